"""Small classifiers that train all their weights, on word embeddings and frozen region features."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_debias.backbones.base import AnswersAndMetrics, Backbone, Scorer
from hf_debias.backbones.classification.outputs import Encoding, UnimodalHeads, create_pathways, rank_answers
from hf_debias.backbones.classification.word_embeddings import initialize_word_embeddings
from hf_debias.backbones.training_defaults import TrainingDefaults, choose_batch_size
from hf_debias.data.examples import VQAExample
from hf_debias.features.grid_extractor import DEFAULT_FEATURE_MODEL
from hf_debias.features.region_provider import RegionProvider, Regions
from hf_debias.pathways import Needs, Pathways
from hf_debias.processing.batches import ClassifierBatch, WordRegionInputs
from hf_debias.processing.classifier_collators import WordRegionCollator
from hf_debias.processing.vocabularies import PADDING_ID, ClassifierVocabularies
from hf_debias.serialization.manifest import BackboneRecord
from hf_debias.serialization.model_files import FULL_WEIGHTS_FILE
from hf_debias.serialization.weights import load_module_weights


class RegionClassifierBackbone(Backbone[ClassifierBatch[WordRegionInputs]]):
    """A subclass implements `build`, `layout` and `fuse`.

    Attributes:
        embedding: The word embeddings.
        question_encoder: A GRU over the words, whose state has the size `options.hidden_size`.
        classifier: Maps the joint representation to logits.
    """

    kind = "classifier"
    default_feature_model = DEFAULT_FEATURE_MODEL
    training_option_names = ("max_answers", "hidden_size", "word_embeddings")
    benefits_from_image_sharing = False
    state_keys: ClassVar[Mapping[str, str]] = {"question_encoder": "reader"}
    regions: RegionProvider
    vocabularies: ClassifierVocabularies
    classifier: nn.Module

    @abstractmethod
    def build(self) -> None:
        """Create `classifier` and the layers of `fuse`, once `vocabularies` exists."""

    @abstractmethod
    def fuse(self, question: Tensor, regions: Regions) -> Encoding:
        """Combine the two modalities.

        Args:
            question: [Q, size] the result of `encode_words`.
            regions: Each question's regions.

        Returns:
            The representations.
        """

    def encode_words(self, embeddings: Tensor, lengths: Tensor) -> Tensor:
        """Return one vector for each question, from its word `embeddings` [N, L, size] and their `lengths` [N]."""
        return self.question_encoder(embeddings)[0][torch.arange(len(embeddings), device=lengths.device), lengths - 1]

    def prepare_training(self, examples: Sequence[VQAExample], peft_config: Any = None) -> None:
        super().prepare_training(examples, peft_config)
        if not self.vocabularies:  # a restored model keeps its classes and words
            vocabularies = ClassifierVocabularies.fit(examples, self.options.max_answers, with_words=True)
            assert vocabularies.words is not None
            embeddings = initialize_word_embeddings(vocabularies.words, self.options.word_embeddings)
            self._build_layers(vocabularies, embeddings)

    def add_branches(self, needs: Needs) -> None:
        self.branches.configure(needs, self.layout, self.options.hidden_size, self.device)

    def get_training_defaults(self, question_count: int) -> TrainingDefaults:
        return TrainingDefaults(
            learning_rate=2e-3,
            optim="adamax",
            max_grad_norm=0.25,
            epochs=15,
            questions_per_step=choose_batch_size(question_count, 32, 512),
        )

    def forward(self, batch: ClassifierBatch[WordRegionInputs]) -> Pathways:
        return create_pathways(self._encode(batch["inputs"]), self.classifier, self.branches, batch)

    def generate_answers(self, batch: ClassifierBatch[WordRegionInputs], scorer: Scorer) -> AnswersAndMetrics:
        encoding = self._encode(batch["inputs"])
        pathways = create_pathways(encoding, self.classifier, self.branches, batch)
        return rank_answers(pathways, scorer, self.vocabularies.answers, encoding.attended_boxes)

    def save(self, directory: Path, state: Mapping[str, Tensor] | None = None) -> BackboneRecord:
        save_file(dict(state or self.state_dict()), directory / FULL_WEIGHTS_FILE)
        record = super().save(directory, state)
        return record | {"branches": list(self.branches), "word_width": self.embedding.embedding_dim}

    def restore_layers(self, directory: Path, record: BackboneRecord) -> None:
        vocabularies = ClassifierVocabularies.load(directory, with_words=True)
        assert vocabularies.words is not None
        self._build_layers(vocabularies, torch.empty(len(vocabularies.words), record["word_width"]))
        self.add_branches(Needs(**dict.fromkeys(record["branches"], True)))

    def load_weights(self, directory: Path) -> None:
        load_module_weights(self, directory / FULL_WEIGHTS_FILE)

    def _build_layers(self, vocabularies: ClassifierVocabularies, embeddings: Tensor) -> None:
        assert vocabularies.words is not None
        self.vocabularies, self.branches = vocabularies, UnimodalHeads()
        self.collator = WordRegionCollator(vocabularies.answers, vocabularies.words, self.regions.loader)
        self.embedding = nn.Embedding.from_pretrained(embeddings, freeze=False, padding_idx=PADDING_ID)
        self.question_encoder = nn.GRU(embeddings.shape[1], self.options.hidden_size, batch_first=True)
        self.build()
        self.to(self.regions.device)

    def _encode(self, inputs: WordRegionInputs) -> Encoding:
        regions = self.regions.get_regions(inputs["regions"]).select(inputs["regions"]["image_indices"])
        word_ids = inputs["word_ids"]
        text_encodings = self.encode_words(self.embedding(word_ids), (word_ids != PADDING_ID).sum(-1))
        return self.fuse(text_encodings.index_select(0, inputs["text_indices"]), regions)
