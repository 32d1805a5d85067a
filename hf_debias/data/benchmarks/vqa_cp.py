"""VQA-CP v1 and v2: from the original files, or rebuilt from VQA and the list of test questions."""

import numpy as np
from datasets import DatasetDict

from hf_debias.data.benchmarks.benchmark_files import BenchmarkFiles, read_question_ids
from hf_debias.data.benchmarks.downloads import Download
from hf_debias.data.benchmarks.image_sets import COCO_2014
from hf_debias.data.benchmarks.vqa import LABELED_SPLITS, get_split_downloads, read_question_file, read_splits
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.schema import concatenate_tables, get_arrow_column, select_rows
from hf_debias.errors import UserError

# The authors' host no longer serves the files. The GGE repository includes the test ids for scoring predictions.
TEST_IDS_URL = "https://raw.githubusercontent.com/GeraldHan/GGE/7000511ab8b7dffc18e80989598dee79029acf9f/util"
QUESTION_COUNTS = {1: {"train": 244_547, "test": 125_314}, 2: {"train": 438_183, "test": 219_928}}


def load_vqa_cp(version: int, options: ReadOptions) -> DatasetDict:
    """Load VQA-CP from its original files in `data_dir`, or else rebuild it from VQA.

    Args:
        version: 1 or 2.
        options: Provides `data_dir` and `image_dir`.

    Returns:
        The train and test splits, or only the one whose original files exist.
    """
    files = BenchmarkFiles(options.data_dir)
    return COCO_2014.attach_images(
        _read_original_files(version, files) or _rebuild_splits(version, files), files, options
    )


def _read_original_files(version: int, files: BenchmarkFiles) -> DatasetDict:
    tables = DatasetDict()
    for split, published_count in QUESTION_COUNTS[version].items():
        names = [f"vqacp_v{version}_{split}_{file_type}.json" for file_type in ("questions", "annotations")]
        question_path, annotation_path = map(files.find_local_file, names)
        if question_path and annotation_path:
            tables[split] = read_question_file(question_path, annotation_path)
            files.check_published_count(question_path, "questions", len(tables[split]), published_count)
        elif existing_path := question_path or annotation_path:
            raise UserError(
                f"Only {existing_path} was found, but both files of the split are required. "
                f"{files.placement_advice} {' and '.join(names)}"
            )
    return tables


def _rebuild_splits(version: int, files: BenchmarkFiles) -> DatasetDict:
    """Repartition the VQA train and val questions: the listed ids form test, and the remainder forms train."""
    name = f"qid2type_cpv{version}.json"
    downloads = {name: Download(f"{TEST_IDS_URL}/{name}", megabytes=5)}
    for coco_split in LABELED_SPLITS.values():
        downloads |= get_split_downloads(version, coco_split)
    id_file = files.fetch_files(downloads)[0]
    test_ids = np.unique(read_question_ids(id_file))
    combined_table = concatenate_tables(list(read_splits(version, LABELED_SPLITS, files).values()))
    # With the complete VQA files, a short id list is an error: it would put test questions into train.
    published_counts = QUESTION_COUNTS[version]
    files.check_published_count(
        id_file,
        "test questions",
        len(test_ids),
        published_counts["test"],
        len(combined_table) == sum(published_counts.values()),
    )
    is_test = np.isin(get_arrow_column(combined_table, "question_id").to_numpy(), test_ids)
    if missing_count := len(test_ids) - int(is_test.sum()):
        raise UserError(
            f"{missing_count:,} test questions in {id_file} are not in VQA v{version}'s train and val files. "
            f"Use the complete files of VQA v{version}, and the id list of the same version."
        )
    return DatasetDict(
        train=select_rows(combined_table, np.flatnonzero(~is_test)),
        test=select_rows(combined_table, np.flatnonzero(is_test)),
    )
