"""A command's input paths, and regexes for the start of each output format. Only a matching file is overwritten."""

import argparse
from pathlib import Path

from hf_debias.data.loading.dispatch import list_data_files
from hf_debias.serialization.model_files import list_loaded_paths, list_model_directories

_JSON_STRING = rb'"(?:[^"\\]|\\.)*"'
PREDICTIONS_SIGNATURE = rb'\[\{"question_id": (?:-?\d+|%b), "answer": %b(?:\}|, "confidence": )' % ((_JSON_STRING,) * 2)
PARTIAL_PREDICTIONS_SIGNATURE = rb'\n\["[0-9a-f]{32}", '
SCORES_SIGNATURE = rb'\{\n  "verdict": '  # also audits and comparisons
REPORT_SIGNATURE = rb"\s*<!DOCTYPE html>.{0,300}default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MARKDOWN_SIGNATURE = rb"[^\n]*\n\n\*\*Scores in percent\*\*\n\n\| Run \| Seeds \|"
LATEX_SIGNATURE = rb"\\begin\{table\}\n\\centering\n\\caption\{Scores in percent\."

_MODEL_OPTIONS = ("model_name_or_path", "base_model", "feature_model", "word_embeddings", "features")


def list_input_paths(args: argparse.Namespace) -> list[Path]:
    """List the paths that a command must not overwrite.

    Args:
        args: The parsed flags.

    Returns:
        The local data files and model directories that the flags name.
    """
    options = vars(args)
    sources = filter(None, [options.get("dataset"), options.get("train_dataset")])
    data_files = [path for source in sources for path in list_data_files(source, options.get("data_dir"))]
    directories = list_model_directories(map(options.get, _MODEL_OPTIONS))
    return [*data_files, *directories, *(path for directory in directories for path in list_loaded_paths(directory))]
