"""Collates an image's questions as one token tree, for decoder-only models."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_debias.data.examples import ImageGroup, VQAExample
from hf_debias.data.text import get_common_prefix_length
from hf_debias.features.image_encoder import ImageLoader, Tensors
from hf_debias.pathways import Needs
from hf_debias.processing.batches import CausalLMBatch, TreeInputs
from hf_debias.processing.collator import GenerativeCollator, create_token_labels
from hf_debias.processing.prompt import Prompt
from hf_debias.processing.token_tree import TokenTree

# More questions in a row would share more prefixes, but attention is quadratic in a row's length.
QUESTION_ONLY_GROUP_SIZE = 16

AnswerPositions = list[tuple[int, int]]  # the row and the node that predict each token of one answer
# Maps a tree, and the tensors of its image if it has one, to position ids of shape [L] or [axes, L].
PositionFunction = Callable[[TokenTree, Tensors | None], Tensor]


def get_depth_positions(tree: TokenTree, _image: Tensors | None) -> Tensor:
    """Compute the position ids of a model with one position axis.

    Args:
        tree: A row.
        _image: Not used.

    Returns:
        [L] each node's depth, which is its position in an ordinary sequence.
    """
    return torch.tensor(tree.depths)


class CausalLMCollator(GenerativeCollator[CausalLMBatch, Prompt]):
    """Builds one row for each image group.

    Args:
        prompt: Converts text to token ids.
        image_loader: Prepares the images. Its results have the key "span": the ids that stand for the image.
        max_new_tokens: The limit on a generated answer.
        image_token_count: The maximum length of a span.
        max_sequence_length: The model's limit on a sequence, if it has one.
        compute_positions: Gives a row's position ids. It must be picklable.
    """

    def __init__(
        self,
        prompt: Prompt,
        image_loader: ImageLoader,
        max_new_tokens: int | None,
        image_token_count: int,
        max_sequence_length: int | None,
        compute_positions: PositionFunction,
    ) -> None:
        # A row stores the text before the question, such as a system prompt, only once.
        empty_prompt, other_prompt = prompt.encode_text_prompts(["", "?"])
        prefix_length = get_common_prefix_length(empty_prompt, other_prompt)
        token_counts = len(empty_prompt) - prefix_length, image_token_count + prefix_length
        super().__init__(prompt, image_loader, max_new_tokens, *token_counts, max_sequence_length)
        self.compute_positions = compute_positions

    def __call__(self, groups: Sequence[ImageGroup], needs: Needs, with_labels: bool) -> CausalLMBatch:
        examples = [example for group in groups for example in group]
        answer_ids = self.encode_answers([example.answer or "" for example in examples]) if with_labels else []
        # The last prompt token predicts an answer's first token, and the stop token is never an input.
        answer_inputs = [ids[:-1] for ids in answer_ids] or [[] for _ in examples]
        images = [self.image_loader(group[0].image) for group in groups]

        with_vision = with_labels and needs.vision
        trees, joint_positions, vision_positions = [], list[AnswerPositions](), []
        for row_index, (group, image) in enumerate(zip(groups, images, strict=True)):
            group_answers = answer_inputs[len(joint_positions) : len(joint_positions) + len(group)]
            texts = [example.text for example in group] + [""] * (len(group) * with_vision)
            prompts = self.prompt.encode_multimodal_prompts(texts, image["tensors"]["span"].tolist())
            tree, positions = _build_tree(row_index, prompts, group_answers * (1 + with_vision))
            self._check_length(max(tree.depths) + (1 if with_labels else self.max_answer_length), group)
            trees.append(tree)
            joint_positions += positions[: len(group)]
            vision_positions += positions[len(group) :]
        with_question = with_labels and needs.question
        return {
            "images": images,
            "multimodal_inputs": self._pad_trees(trees, [image["tensors"] for image in images], joint_positions),
            "question_count": len(examples),
            "labels": create_token_labels(answer_ids) if with_labels else None,
            "vision_positions": _stack_positions(vision_positions) if with_vision else None,
            "question_only_inputs": self._collate_questions(examples, answer_inputs) if with_question else None,
            "unimodal_gradient": needs.unimodal_gradient,
        }

    def _collate_questions(self, examples: list[VQAExample], answer_inputs: list[list[int]]) -> TreeInputs:
        """Build separate rows without images, in which similar questions of different images share prefixes."""
        prompts = self.prompt.encode_text_prompts([example.text for example in examples])
        sorted_indices = sorted(range(len(prompts)), key=prompts.__getitem__)
        row_count = -(-len(prompts) // QUESTION_ONLY_GROUP_SIZE)
        trees, positions_by_example = [], dict[int, AnswerPositions]()
        for row_index, indices in enumerate(np.array_split(sorted_indices, row_count)):
            row_prompts, row_answers = ([items[index] for index in indices] for items in (prompts, answer_inputs))
            tree, positions = _build_tree(row_index, row_prompts, row_answers)
            trees.append(tree)
            positions_by_example.update(zip(indices, positions, strict=True))
        return self._pad_trees(
            trees, [None] * len(trees), [positions_by_example[index] for index in range(len(prompts))]
        )

    def _pad_trees(
        self, trees: list[TokenTree], images: Sequence[Tensors | None], answer_positions: list[AnswerPositions]
    ) -> TreeInputs:
        """Stack trees as rows of equal length. A padding node attends only to itself."""
        length, pad_token_id = max(len(tree.token_ids) for tree in trees), self.prompt.tokenizer.eos_token_id
        position_ids = map(self.compute_positions, trees, images, strict=True)
        return {
            "input_ids": torch.tensor(
                [tree.token_ids + [pad_token_id] * (length - len(tree.depths)) for tree in trees]
            ),
            "position_ids": torch.stack([pad(ids, (0, length - ids.shape[-1])) for ids in position_ids], -2),
            "subtree_ends": torch.tensor(
                [[*tree.subtree_ends, *range(len(tree.depths) + 1, length + 1)] for tree in trees]
            ),
            "answer_positions": _stack_positions(answer_positions),
        }


def _build_tree(
    row_index: int, prompts: list[list[int]], answer_inputs: list[list[int]]
) -> tuple[TokenTree, list[AnswerPositions]]:
    tree = TokenTree([prompt + answer for prompt, answer in zip(prompts, answer_inputs, strict=True)])
    paths = (path[len(prompt) - 1 :] for prompt, path in zip(prompts, tree.paths, strict=True))
    return tree, [[(row_index, node) for node in path] for path in paths]


def _stack_positions(answer_positions: list[AnswerPositions]) -> Tensor:
    """Return the positions of all answers, with shape [2, S]."""
    return torch.tensor([position for positions in answer_positions for position in positions]).T
