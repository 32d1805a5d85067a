"""The simplified MuRel of "RUBi: Reducing Unimodal Biases for Visual Question Answering"."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_debias.backbones.classification.outputs import Encoding, compute_masked_mean
from hf_debias.backbones.classification.region_classifier import RegionClassifierBackbone
from hf_debias.backbones.training_defaults import TrainingDefaults, choose_batch_size
from hf_debias.features.region_provider import Regions
from hf_debias.pathways import Layout

GLIMPSE_COUNT = 2
CHUNK_SIZE = 50
RANK = 15
ROOT_EPSILON = 1e-4  # the square root's slope is infinite at zero


class BlockFusion(nn.Module):
    """From "BLOCK: Bilinear Superdiagonal Fusion for Visual Question Answering and Visual Relationship Detection"."""

    def __init__(self, question_size: int, region_size: int, chunk_count: int, output_size: int) -> None:
        super().__init__()
        self.question_input = nn.Linear(question_size, chunk_count * CHUNK_SIZE)
        self.region_input = nn.Linear(region_size, chunk_count * CHUNK_SIZE)
        # One linear map for each chunk and modality. Its last input is the constant 1, for a bias.
        bound, shape = CHUNK_SIZE**-0.5, (chunk_count, CHUNK_SIZE + 1, RANK, CHUNK_SIZE)
        self.question_maps = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.region_maps = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.output = nn.Linear(chunk_count * CHUNK_SIZE, output_size)

    def forward(self, question: Tensor, regions: Tensor) -> Tensor:
        """Return the fusion [Q, R, output_size] of `question` [Q, size] with each of `regions` [Q, R, size]."""
        question, regions = (
            nn.functional.pad(projected.unflatten(-1, (-1, CHUNK_SIZE)), (0, 1), value=1.0)
            for projected in (self.question_input(question), self.region_input(regions))
        )
        factors = torch.einsum("qci,cirj->qcrj", question, self.question_maps)
        # Summing over the rank before applying the regions takes a tenth of the work of mapping each region first.
        per_question = torch.einsum("qcrj,cirj->qcij", factors, self.region_maps)
        products = torch.einsum("qnci,qcij->qncj", regions, per_question).float()
        signed_roots = products * (products.square() + ROOT_EPSILON) ** -0.25
        return self.output(nn.functional.normalize(signed_roots, dim=-1).flatten(2))


class SmrlBackbone(RegionClassifierBackbone):
    """Fuses the question with each region, and takes the maximum over the regions."""

    display_name = "S-MRL"

    def build(self) -> None:
        hidden_size = self.options.hidden_size
        attention_size = max(hidden_size // 2, 1)
        self.glimpses = nn.Sequential(
            nn.Linear(hidden_size, attention_size), nn.ReLU(), nn.Linear(attention_size, GLIMPSE_COUNT, bias=False)
        )
        self.word_dropout = nn.Dropout(0.25)
        self.fusion = BlockFusion(
            GLIMPSE_COUNT * hidden_size, self.regions.feature_size, max(hidden_size // CHUNK_SIZE, 1), 2 * hidden_size
        )
        self.classifier = nn.Sequential(
            nn.Linear(2 * hidden_size, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, len(self.vocabularies.answers)),
        )

    @property
    def layout(self) -> Layout:
        hidden_size = self.options.hidden_size
        return Layout(
            self.kind,
            len(self.vocabularies.answers),
            2 * hidden_size,
            GLIMPSE_COUNT * hidden_size,
            self.regions.feature_size,
        )

    def get_training_defaults(self, question_count: int) -> TrainingDefaults:
        return replace(
            super().get_training_defaults(question_count),
            learning_rate=3e-4,
            optim="adamw_torch_fused",
            epochs=22,
            questions_per_step=choose_batch_size(question_count, 32, 256),
        )

    def encode_words(self, embeddings: Tensor, lengths: Tensor) -> Tensor:
        states = self.question_encoder(self.word_dropout(embeddings))[0]
        is_padding = torch.arange(embeddings.shape[1], device=embeddings.device) >= lengths[:, None]
        weights = self.glimpses(states).masked_fill(is_padding[..., None], -torch.inf).softmax(1)
        return (weights.mT @ states).flatten(1)

    def fuse(self, question: Tensor, regions: Regions) -> Encoding:
        joint = regions.mask_padding(self.fusion(question, regions.features)).amax(1)
        return Encoding(joint, question, compute_masked_mean(regions.features, regions.region_mask))
