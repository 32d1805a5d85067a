"""VQA v1 and v2, and the file readers that the derived benchmarks share."""

import logging
from pathlib import Path

from datasets import Dataset, DatasetDict

from hf_debias.data.benchmarks.benchmark_files import BenchmarkFiles
from hf_debias.data.benchmarks.downloads import Download
from hf_debias.data.benchmarks.image_sets import COCO_2014, COCO_2015
from hf_debias.data.loading.local_files import read_files
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.priors.question_types import QuestionTypes
from hf_debias.data.schema import get_column, set_column

logger = logging.getLogger(__name__)

VQA_URL = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
QUESTION_COUNTS = {
    1: {"train2014": 248_349, "val2014": 121_512, "test-dev2015": 60_864, "test2015": 244_302},
    2: {"train2014": 443_757, "val2014": 214_354, "test-dev2015": 107_394, "test2015": 447_793},
}
# The 2015 answers are private to the VQA evaluation server, so val2014 is the split that can be scored locally.
LABELED_SPLITS = {"train": "train2014", "test": "val2014"}
UNLABELED_SPLITS = {"test-dev2015": "test-dev2015", "test2015": "test2015"}
_MEGABYTES_OF_QUESTIONS = {"Train": 7, "Val": 4, "Test": 9}
_MEGABYTES_OF_ANNOTATIONS = {"Train": 22, "Val": 11}


def load_vqa_release(version: int, options: ReadOptions) -> DatasetDict:
    """Load VQA v1 or v2.

    Args:
        version: 1 or 2.
        options: Provides `data_dir` and `image_dir`.

    Returns:
        The splits of `LABELED_SPLITS` and `UNLABELED_SPLITS` that `select_available_splits` selects.
    """
    files = BenchmarkFiles(options.data_dir)
    tables = read_splits(version, select_available_splits(version, LABELED_SPLITS | UNLABELED_SPLITS, files), files)
    for image_set, coco_splits in ((COCO_2014, LABELED_SPLITS), (COCO_2015, UNLABELED_SPLITS)):
        if selected_tables := {split: table for split, table in tables.items() if split in coco_splits}:
            tables.update(image_set.attach_images(selected_tables, files, options))
    return tables


def get_split_downloads(version: int, coco_split: str) -> dict[str, Download]:
    """List the files of one split.

    Args:
        version: 1 or 2.
        coco_split: The split's COCO name, such as "val2014".

    Returns:
        The archive of the question file and of the annotation file, if that is public, by file name.
    """
    prefix, archive_split = "v2_" if version == 2 else "", coco_split[:-4].removesuffix("-dev").capitalize()
    downloads = {
        f"{prefix}OpenEnded_mscoco_{coco_split}_questions.json": Download(
            f"{VQA_URL}/{prefix}Questions_{archive_split}_mscoco.zip", _MEGABYTES_OF_QUESTIONS[archive_split]
        )
    }
    if archive_split in _MEGABYTES_OF_ANNOTATIONS:
        downloads[f"{prefix}mscoco_{coco_split}_annotations.json"] = Download(
            f"{VQA_URL}/{prefix}Annotations_{archive_split}_mscoco.zip", _MEGABYTES_OF_ANNOTATIONS[archive_split]
        )
    return downloads


def select_available_splits(version: int, coco_splits: dict[str, str], files: BenchmarkFiles) -> dict[str, str]:
    """Select the splits that have local files, or all splits if none has.

    Args:
        version: 1 or 2.
        coco_splits: The COCO name of each candidate split.
        files: The local files.

    Returns:
        The selected entries of `coco_splits`.
    """
    local_splits = {
        split: coco_split
        for split, coco_split in coco_splits.items()
        if any(
            files.find_local_file(name, download) for name, download in get_split_downloads(version, coco_split).items()
        )
    }
    for split, coco_split in coco_splits.items():
        if local_splits and split not in local_splits and split in LABELED_SPLITS:
            names = " and ".join(get_split_downloads(version, coco_split))
            logger.warning("There is no %s split, because %s does not contain %s.", split, files.data_dir, names)
    return local_splits or coco_splits


def read_splits(version: int, coco_splits: dict[str, str], files: BenchmarkFiles) -> DatasetDict:
    """Read splits, downloading their missing files.

    Args:
        version: 1 or 2.
        coco_splits: The COCO name of each split to read.
        files: The local files.

    Returns:
        The tables by split name, without image paths.
    """
    # Fetch all files before reading any, so that the total size is logged and a failure lists every missing file.
    files.fetch_files(
        {
            name: download
            for coco_split in coco_splits.values()
            for name, download in get_split_downloads(version, coco_split).items()
        }
    )
    tables = DatasetDict()
    for split, coco_split in coco_splits.items():
        paths = files.fetch_files(get_split_downloads(version, coco_split))
        tables[split] = read_question_file(*paths)
        files.check_published_count(paths[0], "questions", len(tables[split]), QUESTION_COUNTS[version][coco_split])
    return tables


def read_question_file(question_path: Path, annotation_path: Path | None = None) -> Dataset:
    """Read a question file in the official VQA layout.

    Args:
        question_path: The question file.
        annotation_path: Its annotation file, if any.

    Returns:
        The table with VQA question types and without image paths.
    """
    annotation_paths = {question_path: annotation_path} if annotation_path else {}
    return read_files(
        {"test": [question_path]},
        question_path.parent,
        ReadOptions(),
        annotation_paths,
        postprocess=_add_vqa_question_types,
    )["test"]


def _add_vqa_question_types(table: Dataset) -> Dataset:
    if "question_type" in table.column_names:
        return table
    return set_column(table, "question_type", QuestionTypes.from_vqa().get_types(get_column(table, "question")))
