"""VQA-CE and VQA-VS, whose test questions belong to named subsets."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from datasets import Dataset, DatasetDict

from hf_debias.data.benchmarks.benchmark_files import BenchmarkFiles, read_question_ids
from hf_debias.data.benchmarks.downloads import Download
from hf_debias.data.benchmarks.image_sets import COCO_2014
from hf_debias.data.benchmarks.vqa import LABELED_SPLITS, read_question_file, read_splits, select_available_splits
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.schema import get_column, set_column
from hf_debias.errors import UserError

VQA_CE_URL = "https://github.com/cdancette/detect-shortcuts/releases/download/v1.0"
VQA_CE_SUBSET_FILES = {"counterexample": ("counterexamples.json", 63_298), "hard": ("hard.json", 3_375)}
VQA_CE_DEFAULT_SUBSET = "easy"

VQA_VS_URL = "https://github.com/PhoebusSi/VQA-VS"
VQA_VS_SPLIT_NAMES = {"train": "Training", "validation": "Val", "test": "IID-Test"}
VQA_VS_SUBSETS = ("QT", "KW", "KWP", "QT+KW", "KO", "KOP", "QT+KO", "KW+KO", "QT+KW+KO")
VQA_VS_VALIDATION_COUNT = 32_723


def load_vqa_ce(options: ReadOptions) -> DatasetDict:
    """Load VQA-CE: the VQA v2 validation questions, each labeled counterexample, easy or hard.

    Args:
        options: Provides `data_dir` and `image_dir`.

    Returns:
        The test split with a `subsets` column, and the train split unless `data_dir` has only the test files.
    """
    files = BenchmarkFiles(options.data_dir)
    paths = files.fetch_files(
        {name: Download(f"{VQA_CE_URL}/{name}", megabytes=1) for name, _ in VQA_CE_SUBSET_FILES.values()}
    )
    tables = read_splits(2, select_available_splits(2, LABELED_SPLITS, files) | {"test": LABELED_SPLITS["test"]}, files)
    subset_paths = dict(zip(VQA_CE_SUBSET_FILES, paths, strict=True))
    for subset, path in subset_paths.items():
        files.check_published_count(path, "questions", len(read_question_ids(path)), VQA_CE_SUBSET_FILES[subset][1])
    tables["test"] = _add_subsets_column(tables["test"], subset_paths, default_subsets=[VQA_CE_DEFAULT_SUBSET])
    return COCO_2014.attach_images(tables, files, options)


def load_vqa_vs(options: ReadOptions) -> DatasetDict:
    """Load VQA-VS, which must be downloaded manually.

    Args:
        options: Provides `data_dir` and `image_dir`.

    Returns:
        The splits that have files in `data_dir`. The `subsets` column of test lists the out-of-distribution sets.
    """
    files = BenchmarkFiles(options.data_dir)
    file_pairs = {
        split: [f"{source_split}-Ques.json", f"{source_split}-Ans.json"]
        for split, source_split in VQA_VS_SPLIT_NAMES.items()
    }
    subset_files = {subset: f"OOD-Test-{subset}-Ques.json" for subset in VQA_VS_SUBSETS}
    required_files = file_pairs | {"test": [*file_pairs["test"], *subset_files.values()]}
    local_splits = [split for split, names in required_files.items() if any(map(files.find_local_file, names))]
    path_by_name = {
        name: files.find_local_file(name) for split in local_splits or required_files for name in required_files[split]
    }
    paths = {name: path for name, path in path_by_name.items() if path}
    if missing_names := [name for name in path_by_name if name not in paths]:
        file_list = "\n".join(f"  {name}" for name in missing_names)
        raise UserError(f"VQA-VS must be downloaded manually: see {VQA_VS_URL}\n{files.placement_advice}\n{file_list}")
    tables = DatasetDict(
        {split: read_question_file(*(paths[name] for name in file_pairs[split])) for split in local_splits}
    )
    if "validation" in tables:
        files.check_published_count(
            paths["Val-Ques.json"], "questions", len(tables["validation"]), VQA_VS_VALIDATION_COUNT
        )
    if "test" in tables:
        tables["test"] = _add_subsets_column(
            tables["test"], {subset: paths[name] for subset, name in subset_files.items()}, default_subsets=[]
        )
    return COCO_2014.attach_images(tables, files, options)


def _add_subsets_column(table: Dataset, subset_paths: Mapping[str, Path], default_subsets: list[str]) -> Dataset:
    """Add the `subsets` column. A question that is in none of `subset_paths` gets `default_subsets`."""
    ids, subsets = get_column(table, "question_id"), defaultdict(list)
    for subset, path in subset_paths.items():
        member_ids = set(read_question_ids(path))
        if unknown_ids := member_ids.difference(ids):
            raise UserError(
                f"{path} lists {len(unknown_ids):,} questions that are not in the test split, such as "
                f"{min(unknown_ids)}. Use the complete test files of the same release."
            )
        for question_id in member_ids:
            subsets[question_id].append(subset)
    return set_column(table, "subsets", [subsets.get(question_id, default_subsets) for question_id in ids])
