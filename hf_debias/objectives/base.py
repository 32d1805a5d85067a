"""The base class of all training methods."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from hf_debias.config_fields import ValueRange, create_boolean_field, create_field
from hf_debias.objectives.uncertainty import compute_entropy
from hf_debias.pathways import BackboneType, Layout, Needs, Pathways


@dataclass
class ObjectiveSettings:
    """The settings that every method has.

    Attributes:
        debias_strength: The scale of the correction. 0 is standard fine-tuning.
        as_printed: Whether to use the paper's formulation and defaults where it specifies them.
    """

    debias_strength: float = create_field(1.0, "The scale of the correction; 0 is standard fine-tuning.", ValueRange(0))
    as_printed: bool = create_boolean_field(False, "Use the paper's formulation and defaults where it specifies them.")


@dataclass(frozen=True)
class SettingDefault:
    """The value that an objective uses for a setting that is `None`.

    Attributes:
        value: The default.
        as_printed: The default when `settings.as_printed` is true.
    """

    value: Any
    as_printed: Any


class Objective(nn.Module):
    """A training method, which computes loss terms and answer scores from `Pathways`. This class is `sft`.

    A subclass declares its inputs in `needs`, builds its heads in `__init__` and returns its loss terms from
    `forward`. Its parameters are trained, and are saved together with its buffers.

    Args:
        settings: An instance of `Settings`. It is not modified: read resolved defaults from `self.settings`.
        layout: The backbone's type and output sizes.

    Attributes:
        Settings: The settings dataclass. Each of its fields becomes a flag.
        backbone_types: The supported backbone types.
        paper: The title of the method's paper, which the model card cites.
        setting_defaults: The defaults for settings that are `None`, by name.
        needs: The outputs that `forward` requires.
        inference_needs: The outputs that `scores` requires.
        requires_calibration: Whether the trainer calls `calibrate`.
        supports_checkpoint_selection: Whether validation scores are a valid criterion for the best checkpoint.
        settings: A copy of the `settings` argument with `setting_defaults` applied.
    """

    Settings: ClassVar[type] = ObjectiveSettings
    backbone_types: ClassVar[tuple[BackboneType, ...]] = ("generator", "classifier")
    paper: ClassVar[str | None] = None
    setting_defaults: ClassVar[dict[str, SettingDefault]] = {}
    needs = Needs()
    inference_needs = Needs()
    requires_calibration = False
    supports_checkpoint_selection = True

    def __init__(self, settings: Any, layout: Layout) -> None:
        super().__init__()
        self.settings = self.resolve_settings(settings)
        self.layout = layout

    @classmethod
    def resolve_settings(cls, settings: Any) -> Any:
        """Apply `setting_defaults` to a copy of `settings`.

        The copy is what a model saves, so a later change of a default does not affect a saved model.

        Args:
            settings: An instance of `Settings`. It is not modified.

        Returns:
            The copy, in which each `None` that has an entry in `setting_defaults` is replaced.
        """
        resolved = copy(settings)  # `dataclasses.replace` would run a subclass's `__post_init__` a second time
        for name, default in cls.setting_defaults.items():
            if getattr(settings, name) is None:
                setattr(resolved, name, default.as_printed if settings.as_printed else default.value)
        return resolved

    @classmethod
    def supports_backbone(cls, backbone_type: BackboneType, settings: Any) -> bool:
        """Check whether this class implements its method for a backbone type.

        Args:
            backbone_type: `generator` or `classifier`.
            settings: An instance of `Settings`, before its defaults are resolved.

        Returns:
            Whether the registry may select this class.
        """
        return backbone_type in cls.backbone_types

    @property
    def strength(self) -> float:
        """The `debias_strength` setting."""
        return float(self.settings.debias_strength)

    @property
    def uncertainty_needs(self) -> Needs:
        """The outputs that `uncertainty` requires."""
        return self.inference_needs

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        """Compute the loss terms. The training loss is their sum, averaged over the questions.

        Args:
            pathways: The outputs listed in `needs`, with labels.

        Returns:
            [Q] weighted loss terms by name.
        """
        return {"answer": pathways.cross_entropy(pathways.joint.logits)}

    def scores(self, pathways: Pathways) -> Tensor:
        """Compute the answer scores. For a generator they must be the joint logits, so that PEFT alone gives the same.

        Args:
            pathways: The outputs listed in `inference_needs`.

        Returns:
            [S, A] logits whose argmax is the predicted answer.
        """
        return pathways.joint.logits

    def compute_answer_details(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute the values that are reported with each predicted answer.

        Args:
            metrics: [Q] the values that `scores` added to `Pathways.notes`, averaged over each answer's slots.

        Returns:
            [Q] values by name.
        """
        return metrics

    def compute_uncertainty(self, pathways: Pathways) -> Tensor:
        """Compute the uncertainty that the curriculum uses as difficulty.

        Args:
            pathways: The outputs listed in `uncertainty_needs`.

        Returns:
            [Q] each question's uncertainty.
        """
        return pathways.per_question(compute_entropy(pathways.joint.logits), with_stop=False)

    def calibrate(self, validation_batches: Sequence[Pathways]) -> None:
        """Fit the parameters that inference uses. The trainer calls it after training if `requires_calibration` is set.

        Args:
            validation_batches: The outputs listed in `inference_needs` for held-out questions, with labels and priors.
        """
