"""The outputs of all generators: `Pathways` under teacher forcing, and greedy decoding."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_debias.backbones.base import AnswersAndMetrics, Scorer
from hf_debias.data.examples import Answer
from hf_debias.pathways import Branch, Labels, Pathways
from hf_debias.processing.batches import TokenLabels


def create_pathways(
    joint: Branch, head: Callable[[Tensor], Tensor], labels: TokenLabels | None, question_count: int
) -> Pathways:
    """Build the `Pathways` of a labeled batch, without the unimodal branches.

    Args:
        joint: The joint branch, with one entry for each label.
        head: Maps hidden states to logits.
        labels: The batch's labels.
        question_count: The number of questions in the batch.

    Returns:
        The pathways.
    """
    assert labels is not None, "forward needs a batch that was collated with labels"
    question_indices, is_stop = labels["question_indices"], labels["is_stop"]
    return Pathways(joint, head, question_indices, is_stop, question_count, Labels(labels["token_ids"]))


def decode_greedily(
    hidden_states: Tensor,
    run_step: Callable[[Tensor], Tensor],
    head: Callable[[Tensor], Tensor],
    decode_tokens: Callable[[list[int]], str],
    stop_token_ids: Sequence[int],
    max_length: int,
    scorer: Scorer,
) -> AnswersAndMetrics:
    """Generate every question's answer, holding only one step's logits at a time.

    Args:
        hidden_states: [Q, hidden_size] the states that predict each answer's first token.
        run_step: Maps the latest tokens [Q] to the states [Q, hidden_size] that predict the next ones.
        head: Maps hidden states to logits.
        decode_tokens: Converts one answer's tokens to text.
        stop_token_ids: The ids that end an answer.
        max_length: The maximum number of tokens in an answer.
        scorer: The objective's `scores`, which is called at each step.

    Returns:
        The answers, and each value that `scorer` logs as [Q] means over the answers' tokens.
    """
    question_count, device = len(hidden_states), hidden_states.device
    stop_ids = torch.tensor(stop_token_ids, device=device)
    active_indices = torch.arange(question_count, device=device)
    token_ids, lengths = torch.zeros_like(active_indices), torch.zeros_like(active_indices)
    log_confidences = torch.zeros(question_count, device=device)
    metric_sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(log_confidences))
    token_ids_by_step = []
    for step in range(max_length):
        if step:
            hidden_states = run_step(token_ids)
        active_states, active_count = hidden_states[active_indices], len(active_indices)
        logits = head(active_states)
        token_ids[active_indices] = logits.argmax(-1)
        token_ids_by_step.append(token_ids.clone())
        is_stop, positions = torch.isin(token_ids[active_indices], stop_ids), torch.arange(active_count, device=device)
        pathways = Pathways(Branch(active_states.float(), logits), head, positions, is_stop, active_count)
        log_confidences[active_indices] += scorer(pathways).log_softmax(-1).amax(-1)
        for name, values in pathways.notes.items():
            metric_sums[name][active_indices] += values * ~is_stop
        active_indices = active_indices[~is_stop]
        if not len(active_indices):
            break
        lengths[active_indices] += 1

    sequences, confidences = torch.stack(token_ids_by_step, 1).tolist(), log_confidences.exp().tolist()
    answers = [
        Answer(decode_tokens(sequence[:length]), confidence, length == max_length)
        for sequence, length, confidence in zip(sequences, lengths.tolist(), confidences, strict=True)
    ]
    return answers, {name: total / lengths.clamp(min=1) for name, total in metric_sums.items()}
