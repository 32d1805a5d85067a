"""Inference during a run, distributed over its processes. Each question is counted once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from datasets import Dataset
from tqdm.auto import tqdm

from hf_debias.data import get_column
from hf_debias.data.examples import Answer, VQAExample, create_examples
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import normalize_answer
from hf_debias.evaluation import evaluate_vqa
from hf_debias.model import VQAModel
from hf_debias.processing.micro_batching import MicroBatch
from hf_debias.training.checkpointing.interruption import SignalCheckpointCallback
from hf_debias.training.config import DebiasConfig
from hf_debias.training.sampling.collator import TrainingCollator
from hf_debias.training.sampling.curriculum import Difficulty

BOOTSTRAP_SAMPLE_COUNT = 200


def compute_scores(
    table: Dataset, answers: Sequence[Answer], prior: AnswerPrior, trained_questions: Sequence[str]
) -> dict[str, Any]:
    """Score generated answers.

    Args:
        table: The questions, with their reference answers.
        answers: The model's answer to each row.
        prior: The training prior.
        trained_questions: The keys of the questions to exclude.

    Returns:
        The result of `evaluate_vqa`, and each question type's mean gate.
    """
    question_ids = get_column(table, "question_id")
    predictions = [{"question_id": key, **answer.to_dict()} for key, answer in zip(question_ids, answers, strict=True)]
    scores = evaluate_vqa(
        table, predictions, prior=prior, resamples=BOOTSTRAP_SAMPLE_COUNT, trained_questions=trained_questions
    )
    return scores | {"gate_per_question_type": (scores["gate"] or {}).get("per_question_type", {})}


class DistributedPredictor:
    """Runs the model without gradients. Every process must make the same calls, and receives all results.

    Args:
        model: The unwrapped model.
        collator: Builds labeled micro-batches.
        accelerator: The trainer's accelerator.
        interruption: Aborts inference after a signal.
        args: Gives `per_device_eval_batch_size` and `disable_tqdm`.
    """

    def __init__(
        self,
        model: VQAModel,
        collator: TrainingCollator,
        accelerator: Accelerator,
        interruption: SignalCheckpointCallback,
        args: DebiasConfig,
    ) -> None:
        self.model, self.collator, self.accelerator = model, collator, accelerator
        self.interruption, self.args = interruption, args
        self.shows_progress = not args.disable_tqdm and accelerator.is_local_main_process

    def _plan_micro_batches(self, examples: Sequence[VQAExample]) -> list[MicroBatch]:
        return self.model.plan_micro_batches(examples, self.args.per_device_eval_batch_size)

    @torch.no_grad()
    def _map_examples[Result](
        self, examples: Sequence[VQAExample], compute_results: Callable[[list[MicroBatch]], dict[int, Result]]
    ) -> list[Result]:
        self.model.eval()
        micro_batches = self._plan_micro_batches(examples)
        if self.accelerator.distributed_type == DistributedType.FSDP:  # all processes gather each layer together
            results = compute_results(micro_batches)
        else:
            rank_batches = micro_batches[self.accelerator.process_index :: self.accelerator.num_processes]
            with self.interruption.allow_abort():
                results = compute_results(rank_batches)
            results = dict(gather_object(list(results.items())))
        return [results[example.index] for example in examples]

    def answer(self, table: Dataset) -> list[Answer]:
        """Generate answers.

        Args:
            table: The questions.

        Returns:
            The answer to each row.
        """
        answer_micro_batches = partial(self.model.answer_micro_batches, progress=self.shows_progress)
        return self._map_examples(create_examples(table), answer_micro_batches)

    def average_over_questions(
        self, examples: Sequence[VQAExample], compute_mean: Callable[[MicroBatch], float]
    ) -> float:
        """Average a value that is computed for each micro-batch.

        Args:
            examples: The questions.
            compute_mean: Maps a micro-batch to the mean over its questions.

        Returns:
            The mean over `examples`.
        """

        def compute_means(micro_batches: list[MicroBatch]) -> dict[int, float]:
            means: dict[int, float] = {}
            for groups in micro_batches:
                means |= dict.fromkeys(_list_indices(groups), compute_mean(groups))
            return means

        return float(np.mean(self._map_examples(examples, compute_means)))

    def compute_difficulty(self, examples: Sequence[VQAExample], measure: str, prior: AnswerPrior) -> Difficulty:
        """Compute the curriculum's difficulty scores.

        Args:
            examples: The labeled training examples.
            measure: The value of `curriculum_difficulty`.
            prior: The training prior.

        Returns:
            One score for each example; higher is harder.
        """
        if measure == "random":
            return np.random.default_rng(self.collator.seed).random(len(examples))
        if measure == "prior":
            question_types = {example.question_type for example in examples}
            distributions = {name: prior.get_distribution(name) for name in question_types}
            probabilities = [
                distributions[example.question_type].get(normalize_answer(example.answer or ""), 0)
                for example in examples
            ]
            return 1 - np.array(probabilities)
        return np.array(self._map_examples(examples, self._compute_uncertainties))

    def _compute_uncertainties(self, micro_batches: list[MicroBatch]) -> dict[int, float]:
        values: dict[int, float] = {}
        for groups in tqdm(micro_batches, desc="Scoring difficulty", disable=not self.shows_progress, leave=False):
            uncertainty = self.model(self.collator(groups, self.model.objective.uncertainty_needs), "uncertainty")
            values.update(zip(_list_indices(groups), uncertainty.tolist(), strict=True))
        return values

    def calibrate(self, examples: Sequence[VQAExample]) -> None:
        """Calibrate the objective. Every process fits on all examples, so that their weights stay equal.

        Args:
            examples: The labeled validation examples.
        """
        objective = self.model.eval().objective
        needs = replace(objective.inference_needs, prior=True)
        with torch.no_grad(), self.interruption.allow_abort():
            pathways = [
                self.model(self.collator(groups, needs), "pathways") for groups in self._plan_micro_batches(examples)
            ]
        objective.calibrate(pathways)


def _list_indices(groups: MicroBatch) -> list[int]:
    return [example.index for group in groups for example in group]
