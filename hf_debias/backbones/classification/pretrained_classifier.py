"""A pretrained model with a LoRA adapter, under new layers that select the answer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from safetensors.torch import save_file
from torch import Tensor, nn

from hf_debias.backbones.base import AnswersAndMetrics, Backbone, Scorer
from hf_debias.backbones.classification.outputs import Encoding, UnimodalHeads, create_pathways, rank_answers
from hf_debias.backbones.pretrained import PretrainedComponent
from hf_debias.data.examples import VQAExample
from hf_debias.pathways import Needs, Pathways
from hf_debias.processing.batches import ClassifierBatch
from hf_debias.processing.vocabularies import ClassifierVocabularies
from hf_debias.serialization.manifest import BackboneRecord
from hf_debias.serialization.model_files import CLASSIFIER_WEIGHTS_FILE
from hf_debias.serialization.weights import load_module_weights


def create_answer_head(input_size: int, hidden_size: int, class_count: int) -> nn.Module:
    """Create a two-layer classifier.

    Args:
        input_size: The size of the joint representation.
        hidden_size: The size of the hidden layer.
        class_count: The number of logits.

    Returns:
        The network.
    """
    return nn.Sequential(
        nn.Linear(input_size, hidden_size), nn.GELU(), nn.LayerNorm(hidden_size), nn.Linear(hidden_size, class_count)
    )


class PretrainedClassifierBackbone[Inputs](Backbone[ClassifierBatch[Inputs]]):
    """A subclass sets `spec`, and implements `build`, `layout` and `encode`.

    Attributes:
        classifier: Maps the joint representation to logits.
    """

    kind = "classifier"
    saved_option_names: ClassVar[tuple[str, ...]] = ("load_in_4bit",)
    training_option_names = ("max_answers", "hidden_size")
    pretrained: PretrainedComponent
    vocabularies: ClassifierVocabularies
    classifier: nn.Module

    @abstractmethod
    def build(self) -> None:
        """Create `collator`, and the new layers on the model's device, once `vocabularies` exists."""

    @abstractmethod
    def encode(self, inputs: Inputs) -> Encoding:
        """Return the representations of a batch's `inputs`."""

    def prepare_training(self, examples: Sequence[VQAExample], peft_config: Any = None) -> None:
        super().prepare_training(examples, peft_config)
        if not self.vocabularies:  # a restored model keeps its classes
            self._build_layers(ClassifierVocabularies.fit(examples, self.options.max_answers))

    def add_branches(self, needs: Needs) -> None:
        self.branches.configure(needs, self.layout, self.options.hidden_size, self.device)

    def forward(self, batch: ClassifierBatch[Inputs]) -> Pathways:
        return create_pathways(self.encode(batch["inputs"]), self.classifier, self.branches, batch)

    def generate_answers(self, batch: ClassifierBatch[Inputs], scorer: Scorer) -> AnswersAndMetrics:
        return rank_answers(self.forward(batch), scorer, self.vocabularies.answers, None)

    def save(self, directory: Path, state: Mapping[str, Tensor] | None = None) -> BackboneRecord:
        record = super().save(directory, state)
        weights = {name: value for name, value in (state or self.state_dict()).items() if not name.startswith("model.")}
        save_file(weights, directory / CLASSIFIER_WEIGHTS_FILE)
        return record | {"branches": list(self.branches)}

    def restore_layers(self, directory: Path, record: BackboneRecord) -> None:
        self._build_layers(ClassifierVocabularies.load(directory))
        self.add_branches(Needs(**dict.fromkeys(record["branches"], True)))

    def load_weights(self, directory: Path) -> None:
        super().load_weights(directory)
        layers = nn.ModuleDict({name: child for name, child in self.named_children() if name != "model"})
        load_module_weights(layers, directory / CLASSIFIER_WEIGHTS_FILE)

    def _build_layers(self, vocabularies: ClassifierVocabularies) -> None:
        self.vocabularies, self.branches = vocabularies, UnimodalHeads()
        self.build()
