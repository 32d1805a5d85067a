"""The names of the files in a saved model's directory, and which of them hf_debias wrote."""

import json
from collections.abc import Iterable
from pathlib import Path

from hf_debias.outputs.directories import DirectoryLayout, list_matching_names

MANIFEST = "hf_debias.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
HEADS_FILE = "debias_heads.safetensors"
CLASSIFIER_WEIGHTS_FILE = "classifier.safetensors"  # the new layers on a pretrained model
FULL_WEIGHTS_FILE = "model.safetensors"  # a model that is trained from scratch
ANSWERS_FILE = "answers.json"
WORDS_FILE = "words.json"
FREQUENT_ENTRIES_FILE = "frequent_entries.json"
TRAINED_QUESTIONS_FILE = "trained_questions.json"
CARD_FILE = "README.md"
RESULTS_FILE = "train_results.json"
HISTORY_FILE = "validation_history.json"
PRIOR_FILE = "answer_prior.json"
TRAINER_STATE_FILE = "trainer_state.json"

_PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_MODEL_FILES = (MANIFEST, ADAPTER_CONFIG, ADAPTER_WEIGHTS, HEADS_FILE, TRAINED_QUESTIONS_FILE)
_CLASSIFIER_FILES = (ANSWERS_FILE, WORDS_FILE, FREQUENT_ENTRIES_FILE, CLASSIFIER_WEIGHTS_FILE, FULL_WEIGHTS_FILE)
_RUN_FILES = (CARD_FILE, RESULTS_FILE, HISTORY_FILE, PRIOR_FILE, TRAINER_STATE_FILE)
# Another model's weights. With our files beside them, transformers would load that model differently.
_WEIGHT_PATTERNS = ("model.safetensors*", "model-*.safetensors", "pytorch_model*.bin*", "adapter_model.bin")


def get_model_layout(is_classifier: bool, is_run: bool = False) -> DirectoryLayout:
    """Return the layout of a saved model's directory.

    Args:
        is_classifier: Whether the model has answer and word vocabularies.
        is_run: Whether a training run writes it, with the model card and its results.
    """
    # Outside a run, the user may have saved the same processor there first.
    run_names = (*_RUN_FILES, *_PROCESSOR_FILES) * is_run
    names = (*_MODEL_FILES, *_WEIGHT_PATTERNS, *_CLASSIFIER_FILES * is_classifier, *run_names)
    return DirectoryLayout(names, (MANIFEST, ADAPTER_CONFIG), _recognize_run_files, "*.md", "*.safetensors")


def list_model_files(directory: Path) -> set[str]:
    """List the files that saving a model has written, or may have.

    Args:
        directory: The model's directory.

    Returns:
        The names of those that exist.
    """
    try:
        is_classifier = "branches" in json.loads((directory / MANIFEST).read_bytes())["backbone"]
    except OSError, ValueError, LookupError, TypeError:  # the save was interrupted
        is_classifier = True
    patterns = (*_MODEL_FILES, *_PROCESSOR_FILES, *_CLASSIFIER_FILES * is_classifier)
    # Earlier releases left PEFT's template of a model card.
    return list_matching_names(directory, patterns) | _find_card(directory, b"[More Information Needed]")


def list_loaded_paths(directory: Path) -> list[Path]:
    """List the files that loading or evaluating a model reads.

    Args:
        directory: The model's directory.

    Returns:
        Their paths, whether or not they exist.
    """
    names = (*_MODEL_FILES, *_PROCESSOR_FILES, *_RUN_FILES, "config.json", "generation_config.json")
    return [directory / name for name in names]


def list_model_directories(names: Iterable[object]) -> list[Path]:
    """Select the local directories of models and feature stores.

    Args:
        names: Any values, including Hub ids and `None`.

    Returns:
        The paths of those that are such directories.
    """
    paths = [Path(name).expanduser() for name in names if name and isinstance(name, str | Path)]
    markers = (MANIFEST, ADAPTER_CONFIG, "config.json", "features.json")
    return [path for path in paths if list_matching_names(path, markers)]


def _recognize_run_files(directory: Path) -> set[str]:
    """Return our files in a directory that was saved or downloaded without a record of them."""
    if not (directory / MANIFEST).is_file():
        return set()
    result_names = list_matching_names(directory, _RUN_FILES) - {CARD_FILE}
    return list_model_files(directory) | result_names | _find_card(directory, b"\n- hf_debias\n")


def _find_card(directory: Path, marker: bytes) -> set[str]:
    path = directory / CARD_FILE
    return {CARD_FILE} if path.is_file() and marker in path.read_bytes().replace(b"\r", b"") else set()
