"""Collates region features from a store, or the images to extract them from."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_debias.data.examples import VQAExample
from hf_debias.data.images.identity import find_ambiguous_id
from hf_debias.errors import UserError, format_option
from hf_debias.features.image_encoder import ImageInput, ImageLoader, Tensors
from hf_debias.features.region_provenance import is_entry_current, matches_scale
from hf_debias.features.region_store import RegionStore

MAX_MEMORY_CACHE_BYTES = 128e6


class PaddedRegions(TypedDict):
    """The regions of N images, padded to R regions each."""

    features: Tensor  # [N, R, feature_size]
    boxes: Tensor | None  # [N, R, 4] x1, y1, x2, y2 as fractions of the image's size
    region_mask: Tensor  # [N, R] False for padding


class RegionInputs(TypedDict):
    """A batch's distinct images."""

    images: PaddedRegions | list[ImageInput]  # a list if some of them have yet to be encoded
    image_indices: Tensor  # [Q] the image of each question


def check_unambiguous_ids(references: Iterable[tuple[str, str]]) -> None:
    """Check that each `image_id`, the key of a store, names one image.

    Args:
        references: Pairs of a path and an `image_id`.

    Raises:
        UserError: If an id names two images.
    """
    if ambiguity := find_ambiguous_id(references):
        image_id, first_path, second_path = ambiguity
        raise UserError(
            f"image_id {image_id!r:.200} names two images, {first_path} and {second_path}, but stored features are "
            "looked up by image_id. Give each image an image_id that is unique across all splits."
        )


def pad_regions(images: list[Tensors]) -> PaddedRegions:
    """Stack several images' regions.

    Args:
        images: Each image's `features`, and `boxes` if it has any.

    Returns:
        The padded tensors.
    """
    features = pad_sequence([image["features"] for image in images], batch_first=True)
    boxes = pad_sequence([image["boxes"] for image in images], batch_first=True) if "boxes" in images[0] else None
    region_counts = torch.tensor([len(image["features"]) for image in images])
    region_mask = (torch.arange(features.shape[1]) < region_counts[:, None]).to(features.device)
    return {"features": features, "boxes": boxes, "region_mask": region_mask}


class RegionLoader:
    """Reads an image's stored entry if that is current, and otherwise prepares the image for the extractor.

    Args:
        store: The stored features, if any.
        image_loader: The extractor's loader; `None` for features that were imported from files.
    """

    def __init__(self, store: RegionStore | None, image_loader: ImageLoader | None) -> None:
        self.store, self.image_loader = store, image_loader
        self._memory_cache: dict[str, Tensors] = {}  # store entries by image_id, which are verified on each use
        self._cached_byte_count = 0

    def __call__(self, examples: Sequence[VQAExample]) -> RegionInputs:
        examples_by_image = {example.image_key: example for example in examples}
        index_by_image = {key: index for index, key in enumerate(examples_by_image)}
        image_indices = torch.tensor([index_by_image[example.image_key] for example in examples])
        images = [self._load_image(example) for example in examples_by_image.values()]
        if all("features" in image["tensors"] for image in images):
            # They are stacked here, because each tensor is copied to a GPU separately.
            return {"images": pad_regions([image["tensors"] for image in images]), "image_indices": image_indices}
        return {"images": images, "image_indices": image_indices}

    def check_references(self, examples: Sequence[VQAExample]) -> None:
        """Check, before a run starts, that the store has the right features for the images without a file.

        Args:
            examples: The run's examples.

        Raises:
            UserError: If an image has no features, or shares its `image_id` with another image.
        """
        if not self.store:
            return
        examples = list({example.image_key: example for example in examples}.values())
        # An example with a file and an extractor never gets another file's entry.
        image_ids = {example.image_id for example in examples if not self._can_extract(example)}
        if missing_ids := sorted(image_id for image_id in image_ids if image_id not in self.store):
            raise self._create_missing_features_error(missing_ids)
        check_unambiguous_ids(
            (example.image, self.store.normalize_id(example.image_id))
            for example in examples
            if example.image_id in image_ids and isinstance(example.image, str)
        )

    def _can_extract(self, example: VQAExample) -> bool:
        image = example.image
        return bool(self.image_loader) and (Path(image).is_file() if isinstance(image, str) else image is not None)

    def _create_missing_features_error(self, image_ids: list[str]) -> UserError:
        assert self.store is not None
        if image_ids == [""]:
            return UserError(
                "This model was trained on imported features and has no detector, so it cannot encode a new image. "
                f"Use predict_dataset on rows with an image_id, or train with {format_option('feature_model')}."
            )
        return UserError(
            f"{self.store.directory} has no features for {len(image_ids):,} of the images, such as image_id "
            f"{image_ids[0]!r}. Add them with `hf-debias features --output {self.store.directory}`."
        )

    def _read_entry(self, image_id: str) -> Tensors | None:
        """Opening a small entry takes longer than training on it, so the first entries stay in memory."""
        if entry := self._memory_cache.get(image_id):
            return entry
        entry = self.store.get(image_id) if self.store else None
        if entry and self._cached_byte_count < MAX_MEMORY_CACHE_BYTES:
            self._memory_cache[image_id] = {name: value.clone() for name, value in entry.items()}  # unmaps the file
            self._cached_byte_count += sum(value.nbytes for value in entry.values())
        return entry

    def _load_image(self, example: VQAExample) -> ImageInput:
        entry, loader = self._read_entry(example.image_id), self.image_loader
        if loader and (not self.store or self._can_extract(example)):
            is_file = isinstance(example.image, str)
            if not (entry and is_file and is_entry_current(entry, example.image, loader.pixel_scale)):
                return loader(example.image)
        if not entry:
            raise self._create_missing_features_error([example.image_id])
        if loader and not matches_scale(entry, loader.pixel_scale):
            raise UserError(
                f"The features of image_id {example.image_id!r:.200} were extracted with another pixel scale than "
                f"the model's, {loader.pixel_scale}. Provide the image files, or add the images to the "
                f"{format_option('features')} directory that the model was trained on."
            )
        return {"cache_key": None, "tensors": entry}
