"""A directory of region features by image id, as `hf-debias features` writes it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file

from hf_debias.data.images.pixel_scale import PixelScale
from hf_debias.errors import UserError, format_option
from hf_debias.features.cache import FeatureStore
from hf_debias.features.image_encoder import Tensors
from hf_debias.features.region_provenance import UNRECORDED_DECODER_VERSION
from hf_debias.outputs.atomic import write_text
from hf_debias.serialization.records import deserialize_record, serialize_record, store_as
from hf_debias.serialization.weights import read_saved_json

METADATA_FILE = "features.json"
BOX_TOLERANCE = 0.01  # file formats round a box differently
# Feature files and tables refer to one COCO image as 42, as COCO_val2014_000000000042, or by that file's path.
_COCO_NAME = re.compile(r"(?:.*[/\\])?(?:COCO_[a-z]+\d{4}_)?(\d{12})(?:\.\w+)?")


@dataclass(frozen=True)
class StoreMetadata:
    """The content of `features.json`.

    Attributes:
        feature_size: The length of a region's vector.
        has_boxes: Whether the entries have boxes.
        feature_model: The model that extracted the features; `None` for imported ones.
        fingerprint: A hash of that model, or else of the features of the reference image.
        reference_image_key: The key of the first imported image.
        pixel_scale: How deep images were mapped to 8 bits for extraction.
        decoder_version: The `DECODER_VERSION` that the store was created with.
    """

    feature_size: int = store_as("width")
    has_boxes: bool = store_as("has_boxes")
    feature_model: str | None = store_as("feature_model")
    fingerprint: str = store_as("fingerprint")
    reference_image_key: str | None = store_as("probe", default=None)
    pixel_scale: PixelScale = store_as("pixel_scale", default_factory=dict)
    decoder_version: int = store_as("decoder_version", default=UNRECORDED_DECODER_VERSION)

    def save(self, directory: Path) -> None:
        """Write the metadata of the store in `directory`."""
        write_text(directory / METADATA_FILE, json.dumps(serialize_record(self), indent=2))


class RegionStore:
    """An existing store.

    Args:
        directory: Its directory.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser().absolute()
        if not (path := self.directory / METADATA_FILE).is_file():
            raise UserError(
                f"{directory} holds no region features. Create them with `hf-debias features --output DIRECTORY`, from "
                f"feature files or from images, and pass that directory as {format_option('features')}."
            )
        self.metadata = deserialize_record(StoreMetadata, read_saved_json(path), path)
        self.is_imported = self.metadata.feature_model is None
        self.entries = FeatureStore(self.directory)

    @classmethod
    def open_for_writing(cls, directory: Path, metadata: StoreMetadata) -> RegionStore:
        """Return a new store with `metadata`, or the one in `directory` if it holds the same kind of features."""
        if not (directory / METADATA_FILE).is_file():
            metadata.save(directory)
        store = cls(directory)
        # Feature files do not record their detector, so `add_imported` compares them image by image instead.
        if store.is_imported != (metadata.feature_model is None) or (
            not store.is_imported and store.metadata.fingerprint != metadata.fingerprint
        ):
            source = store.metadata.feature_model or "feature files"
            raise UserError(
                f"{directory} holds other features, from {source}. Name a new directory with {format_option('output')}."
            )
        return store

    @classmethod
    def open_for_import(cls, directory: Path, image_id: str, regions: Tensors) -> RegionStore:
        """Return the store in `directory` for an import whose first image has `image_id` and `regions`."""
        feature_size, key = regions["features"].shape[1], _compute_key(image_id, is_imported=True)
        metadata = StoreMetadata(feature_size, "boxes" in regions, None, _compute_features_digest(regions), key)
        return cls.open_for_writing(directory, metadata)

    def extend_pixel_scale(self, pixel_scale: PixelScale) -> None:
        """Save the bounds of `pixel_scale` for the sample types that have none. Entries depend on the others."""
        if pixel_scale.keys() - self.metadata.pixel_scale.keys():
            self.metadata = replace(self.metadata, pixel_scale=pixel_scale | self.metadata.pixel_scale)
            self.metadata.save(self.directory)

    def normalize_id(self, image_id: str) -> str:
        """Return the form of `image_id` that all ids of one entry share."""
        return _normalize_id(image_id, self.is_imported)

    def __contains__(self, image_id: str) -> bool:
        return self.entries.get_path(_compute_key(image_id, self.is_imported)).is_file()

    def get(self, image_id: str) -> Tensors | None:
        """Return the entry of `image_id`, if there is one."""
        return self.entries.get(_compute_key(image_id, self.is_imported))

    def put(self, image_id: str, regions: Tensors) -> None:
        """Write `regions` as the entry of `image_id`."""
        self.entries.put(_compute_key(image_id, self.is_imported), regions)

    def add_imported(self, image_id: str, regions: Tensors) -> bool:
        """Add an image from a feature file.

        Args:
            image_id: The image's id.
            regions: Its `features`, and its `boxes` if the file has any.

        Returns:
            Whether the image is new.

        Raises:
            UserError: If the features come from another detector than the store's.
        """
        entry, metadata = self.get(image_id), self.metadata
        if (regions["features"].shape[1], "boxes" in regions) != (metadata.feature_size, metadata.has_boxes):
            raise UserError(
                f"The features of image {image_id} are not like those in {self.directory} (size "
                f"{metadata.feature_size}, {'with' if metadata.has_boxes else 'without'} boxes). Import each "
                "detector's files into a separate directory."
            )
        if not entry:
            self.put(image_id, regions)
        elif not torch.equal(entry["features"], regions["features"]) or (
            metadata.has_boxes and not torch.allclose(entry["boxes"], regions["boxes"], atol=BOX_TOLERANCE)
        ):
            raise UserError(
                f"image_id {image_id!r:.200} already has other features or boxes in {self.directory}. Give each image "
                "a unique id, or import each detector's files into a separate directory."
            )
        return not entry

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether any image's features have the digest `fingerprint`, checking the reference image first."""
        digests = (_compute_features_digest(load_file(path)) for path in self.directory.glob("*/*.safetensors"))
        return fingerprint == self.metadata.fingerprint or fingerprint in digests

    def get_entry_digest(self, key: str) -> str | None:
        """Return the digest of the features under `key`, such as a saved model's reference image key."""
        regions = self.entries.get(key)
        return _compute_features_digest(regions) if regions else None


def _compute_features_digest(regions: Tensors) -> str:
    return xxhash.xxh3_128_hexdigest(regions["features"].contiguous().numpy().data)


def _normalize_id(image_id: str, is_imported: bool) -> str:
    return str(int(match[1])) if is_imported and (match := _COCO_NAME.fullmatch(image_id)) else image_id


def _compute_key(image_id: str, is_imported: bool) -> str:
    """The key is a hash, because a saved model records one, and an id can be private."""
    return xxhash.xxh3_128_hexdigest(_normalize_id(image_id, is_imported).encode())
