"""Stores tensors by key on disk: the feature cache, and the entries of a region store."""

import contextlib
import logging
from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from hf_debias.cache import get_cache_directory
from hf_debias.errors import format_option
from hf_debias.outputs.atomic import write_atomically

logger = logging.getLogger(__name__)


class FeatureStore:
    """Tensors by key, in one memory-mapped safetensors file for each key.

    A file appears by an atomic rename, so processes can share a store, and a killed one leaves nothing half-written.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, key: str) -> Path:
        """Return the file of `key`."""
        name = xxhash.xxh3_128_hexdigest(key.encode())
        return self.directory / name[:2] / f"{name}.safetensors"

    def get(self, key: str) -> dict[str, Tensor] | None:
        """Return the tensors of `key`; `None` if its file is missing or corrupt."""
        try:
            return load_file(self.get_path(key))
        except FileNotFoundError, SafetensorError:
            return None

    def put(self, key: str, tensors: dict[str, Tensor]) -> int:
        """Store `tensors` under `key`, and return the number of bytes written."""
        with write_atomically(self.get_path(key)) as temporary_path:
            return temporary_path.write_bytes(save({name: value.cpu().contiguous() for name, value in tensors.items()}))


class FeatureCache(FeatureStore):
    """A store of what can be computed again. It stops growing when all the caches beside it fill the budget."""

    # The disk is measured again after this fraction of the budget, to notice what other processes have added.
    RECOUNT_FRACTION = 0.05

    def __init__(self, directory: Path, budget_bytes: float) -> None:
        super().__init__(directory)
        self.budget_bytes = budget_bytes
        self.unchecked_budget_bytes = 0.0
        self.is_full = False

    def put(self, key: str, tensors: dict[str, Tensor]) -> int:
        if self.is_full:
            return 0
        required_bytes = sum(value.nbytes for value in tensors.values())
        if self.unchecked_budget_bytes < required_bytes:
            free_bytes = self.budget_bytes - self._count_used_bytes()
            if free_bytes < required_bytes:
                return self._stop_writing(
                    f"has reached its {self.budget_bytes / 1e9:g} GB ({format_option('feature_cache_gb')})"
                )
            self.unchecked_budget_bytes = min(free_bytes, self.RECOUNT_FRACTION * self.budget_bytes)
        try:
            size = super().put(key, tensors)
        except OSError as error:
            return self._stop_writing(f"cannot be written ({error.strerror})")
        self.unchecked_budget_bytes -= size
        return size

    def _count_used_bytes(self) -> int:
        byte_count = 0
        for path in self.directory.parent.glob("*/*/*"):
            with contextlib.suppress(FileNotFoundError):  # another process's temporary file
                byte_count += path.stat().st_size
        return byte_count

    def _stop_writing(self, reason: str) -> int:
        self.is_full = True
        logger.warning(
            f"The feature cache {self.directory.parent} {reason}, so further images are encoded each time they are "
            "used. The directory is safe to delete."
        )
        return 0


def open_feature_cache(fingerprint: str, budget_gb: float) -> FeatureCache:
    """Open an encoder's cache.

    Args:
        fingerprint: The result of `compute_fingerprint`.
        budget_gb: The disk space that all encoders' caches may use together.

    Returns:
        The cache.
    """
    return FeatureCache(get_cache_directory("features") / fingerprint, budget_gb * 1e9)
