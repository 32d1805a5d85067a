"""The batches that collators produce.

Shapes: Q questions, S answer positions (one for each answer token and stop token), B rows, L tokens in a row.
"""

from typing import NotRequired, TypedDict

from torch import Tensor

from hf_debias.features.image_encoder import ImageInput
from hf_debias.features.region_loader import RegionInputs
from hf_debias.pathways import Needs


class PaddedTokens(TypedDict):
    """Token sequences, padded on the right."""

    input_ids: Tensor
    attention_mask: Tensor


class TokenLabels(TypedDict):
    """A generator's targets."""

    token_ids: Tensor  # [S]
    question_indices: Tensor  # [S]
    is_stop: Tensor  # [S]


class TreeInputs(TypedDict):
    """One `TokenTree` in each row."""

    input_ids: Tensor  # [B, L]
    position_ids: Tensor  # [B, L], or [axes, B, L]
    subtree_ends: Tensor  # [B, L]
    answer_positions: Tensor  # [2, S] the row and the node that predict each answer token; [2, Q] without labels


class CausalLMBatch(TypedDict):
    """The input of `CausalLMBackbone`."""

    images: list[ImageInput]  # one for each row of `multimodal_inputs`
    multimodal_inputs: TreeInputs
    question_count: int
    labels: TokenLabels | None
    vision_positions: Tensor | None  # [2, S] in `multimodal_inputs`, after an empty question
    question_only_inputs: TreeInputs | None
    unimodal_gradient: bool


class EncoderInputs(PaddedTokens):
    """An encoder's prompts. `attention_mask` always has one row for each prompt."""

    image_indices: NotRequired[Tensor]  # each prompt's image, where `input_ids` has one row for each prompt
    segment_ids: NotRequired[Tensor]  # each token's prompt, where `input_ids` has one row for each image
    position_ids: NotRequired[Tensor]


class Seq2SeqBatch(TypedDict):
    """The input of `Seq2SeqBackbone`."""

    images: list[ImageInput]
    multimodal_inputs: EncoderInputs
    prompt_indices: Tensor  # [Q] each question's prompt in `multimodal_inputs`
    labels: TokenLabels | None
    decoder_inputs: PaddedTokens | None
    vision_prompt_indices: Tensor | None  # [Q] the empty prompt of each question's image
    question_only_inputs: EncoderInputs | None
    unimodal_gradient: bool


class ClassLabels(TypedDict):
    """A classifier's targets."""

    label_ids: Tensor  # [Q]
    scores: Tensor  # [Q, classes] the soft VQA scores


class ClassifierBatch[Inputs](TypedDict):
    """The input of a classifier."""

    inputs: Inputs
    labels: ClassLabels | None
    needs: Needs


class WordRegionInputs(TypedDict):
    """The inputs of a classifier that is trained from scratch."""

    regions: RegionInputs
    word_ids: Tensor  # one row for each distinct question text
    text_indices: Tensor  # [Q] each question's row in `word_ids`


class TokenRegionInputs(TypedDict):
    """The inputs of a pretrained classifier on region features."""

    regions: RegionInputs
    tokens: PaddedTokens


class TokenImageInputs(TypedDict):
    """The inputs of a pretrained classifier that has its own vision encoder."""

    images: list[ImageInput]
    tokens: PaddedTokens
    question_mask: Tensor  # [images, maximum questions on an image] False for padding


class ObjectiveInputs[Batch](TypedDict):
    """A labeled batch, with what an objective needs of the run."""

    batch: Batch
    progress: float  # the fraction of training that is complete
    seeds: list[tuple[int, ...]]  # one for each question
    prior: list[Tensor] | None  # the row indices, column indices and values of a sparse [S, classes] matrix
