"""VQA-RAD, and its changed-prior split by the CEDO authors."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from datasets import DatasetDict

from hf_debias.data.benchmarks.benchmark_files import BenchmarkFiles
from hf_debias.data.benchmarks.downloads import Download
from hf_debias.data.benchmarks.image_sets import RADIOLOGY, VQA_RAD_ARCHIVE
from hf_debias.data.loading.local_files import read_files
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.readers import vqa_rad

VQA_RAD_CP_URL = (
    "https://raw.githubusercontent.com/bvyih3/CEDO/0420292a4b193640bd2e242a0171719fc1e5a071/data/vqa-rad-cp"
)
VQA_RAD_COUNTS = {"train": 1_797, "test": 451}
VQA_RAD_CP_COUNTS = {"train": 2_330, "test": 1_185}


def load_vqa_rad(options: ReadOptions) -> DatasetDict:
    """Load VQA-RAD.

    Args:
        options: Provides `data_dir`, `image_dir` and `columns`.

    Returns:
        The train and test splits.
    """
    files = BenchmarkFiles(options.data_dir)
    (path,) = files.fetch_files({vqa_rad.FILE_NAME: VQA_RAD_ARCHIVE})
    return _load_splits({None: path}, VQA_RAD_COUNTS, files, options)


def load_vqa_rad_cp(options: ReadOptions) -> DatasetDict:
    """Load VQA-RAD-CP.

    Args:
        options: Provides `data_dir`, `image_dir` and `columns`.

    Returns:
        The train and test splits.
    """
    files = BenchmarkFiles(options.data_dir)
    downloads = {
        f"{split}.json": Download(f"{VQA_RAD_CP_URL}/{split}.json", megabytes=1) for split in VQA_RAD_CP_COUNTS
    }
    paths = files.fetch_files(downloads, directory_pattern="vqa.rad.cp")
    return _load_splits(dict(zip(VQA_RAD_CP_COUNTS, paths, strict=True)), VQA_RAD_CP_COUNTS, files, options)


def _load_splits(
    paths: Mapping[str | None, Path], published_counts: Mapping[str, int], files: BenchmarkFiles, options: ReadOptions
) -> DatasetDict:
    # Both benchmarks use the file name as `image_id`, so that leaks between them are detected.
    read_options = ReadOptions(columns=replace(options.columns, image="image_name", image_id="image_name"))
    tables = read_files({split: [path] for split, path in paths.items()}, Path(), read_options)
    for split, published_count in published_counts.items():
        files.check_published_count(
            paths.get(split) or paths[None], f"{split} questions", len(tables.get(split, [])), published_count
        )
    return RADIOLOGY.attach_images(tables, files, options)
