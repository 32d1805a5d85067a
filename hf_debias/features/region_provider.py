"""The source of a classifier's regions: a frozen vision model, a feature store, or both."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoConfig

from hf_debias.errors import UserError, format_option
from hf_debias.features.detector_extractor import DetectorExtractor
from hf_debias.features.extractor import ExtractorOptions, RegionExtractor
from hf_debias.features.grid_extractor import GridExtractor
from hf_debias.features.region_loader import RegionInputs, RegionLoader, pad_regions
from hf_debias.features.region_store import RegionStore
from hf_debias.serialization.manifest import BackboneRecord


def load_extractor(name: str, options: ExtractorOptions) -> RegionExtractor:
    """Load a vision model as the extractor that suits its architecture.

    Args:
        name: The Hub id or directory of a DETR, a vision transformer or a ResNet.
        options: How to load it.

    Returns:
        The extractor.
    """
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **options.hub_keywords)
    if config.model_type == "detr":
        return DetectorExtractor(name, options)
    is_detector = any("Detection" in architecture for architecture in config.architectures or ())
    if is_detector or not hasattr(config, "num_channels"):
        raise UserError(
            f"{name} cannot give regions. {format_option('feature_model')} takes a DETR, a vision transformer or a "
            "ResNet."
        )
    return GridExtractor(name, options)


@dataclass
class Regions:
    """The regions of N images or questions, padded to R regions each."""

    features: Tensor  # [N, R, feature_size]
    boxes: Tensor | None  # [N, R, 4] x1, y1, x2, y2 as fractions of the image's size
    region_mask: Tensor  # [N, R] False for padding

    def select(self, indices: Tensor) -> Regions:
        """Return the entries at `indices`."""
        boxes = None if self.boxes is None else self.boxes[indices]
        return Regions(self.features[indices], boxes, self.region_mask[indices])

    def mask_padding(self, scores: Tensor) -> Tensor:
        """Return `scores` [N, R, ...] with -inf for padding, for a softmax or a maximum over the regions."""
        return scores.masked_fill(~self.region_mask[..., None], -torch.inf)

    def get_attended_boxes(self, weights: Tensor) -> Tensor | None:
        """Return the box [N, 4] of the region with the largest of `weights` [N, R, 1]."""
        return None if self.boxes is None else self.boxes.take_along_dim(weights.argmax(1, keepdim=True), 1)[:, 0]


class RegionProvider:
    """Provides region features, and identifies them so that a saved model refuses others.

    Args:
        store_directory: A directory from `hf-debias features`, if any.
        feature_model: The vision model that extracts regions; `None` for imported features.
        options: How to load that model.
        record: What a saved model records of its features, which these must match.
    """

    def __init__(
        self,
        store_directory: str | None,
        feature_model: str | None,
        options: ExtractorOptions,
        record: BackboneRecord | None = None,
    ) -> None:
        self.device = options.device
        self.store = RegionStore(store_directory) if store_directory else None
        self.extractor = load_extractor(feature_model, options) if feature_model else None
        metadata = self.store.metadata if self.store else None
        if self.extractor and metadata:
            if metadata.fingerprint != self.extractor.fingerprint:
                raise UserError(
                    f"The features in {store_directory} were not made by the current weights of {feature_model}. "
                    f"Omit {format_option('feature_model')}, or extract them again."
                )
            self.extractor.loader.pixel_scale = metadata.pixel_scale
        source = metadata or self.extractor
        assert source is not None
        self.feature_size, self.fingerprint = source.feature_size, source.fingerprint
        self.has_boxes = metadata.has_boxes if metadata else True
        self.reference_image_key = metadata.reference_image_key if metadata else None
        self.loader = RegionLoader(self.store, self.extractor.loader if self.extractor else None)
        if record:
            self._match_record(record)

    def get_hyperparameters(self) -> BackboneRecord:
        """Return the name and the fingerprint of the features."""
        return {
            "feature_model": self.extractor.name if self.extractor else None,
            "feature_fingerprint": self.fingerprint,
        }

    def create_record(self) -> BackboneRecord:
        """Return what a saved model needs to find these features again."""
        record = self.get_hyperparameters()
        if self.store and not self.extractor:
            record |= {"features": str(self.store.directory), "feature_probe": self.reference_image_key}
        return record

    def get_regions(self, inputs: RegionInputs) -> Regions:
        """Get a batch's regions, extracting those that were not stored.

        Args:
            inputs: The result of `loader`, on the model's device.

        Returns:
            One entry for each distinct image.
        """
        if isinstance(images := inputs["images"], list):
            assert self.extractor is not None
            images = pad_regions(self.extractor.encode(images, self.device))
        return Regions(**images)

    def _match_record(self, record: BackboneRecord) -> None:
        expected_fingerprint = record["feature_fingerprint"]
        if self.store and (reference_image_key := record.get("feature_probe")):
            # Imported features are identified by one training image, independently of the files' order and format.
            self.reference_image_key = reference_image_key
            self.fingerprint = self.store.get_entry_digest(reference_image_key) or ""
        elif self.store and "features" in record and self.store.has_fingerprint(expected_fingerprint):
            self.reference_image_key, self.fingerprint = None, expected_fingerprint  # an upload records no image
        if self.fingerprint == expected_fingerprint:
            return
        source = self.store.directory if self.store else self.get_hyperparameters()["feature_model"]
        if "features" in record:
            raise UserError(
                f"This model was trained on features from files, and {source} does not hold those. Import the "
                "training files and any others from the same detector into one directory, and pass it as "
                f"{format_option('features')}."
            )
        raise UserError(
            f"This model was trained on the features of {record['feature_model']}, and {source} now gives others. "
            f"Pass the same weights as {format_option('feature_model')}."
        )
