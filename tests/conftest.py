import os
import tempfile
from functools import cache
from pathlib import Path

import pytest

# Set before any Hugging Face library is imported: tests write to no cache of ours, and only
# `real_processor_model` and the tests of real weights use the network.
_temporary_directory = tempfile.TemporaryDirectory(prefix="hf-debias-tests-", ignore_cleanup_errors=True)
os.environ["HF_DEBIAS_CACHE"] = f"{_temporary_directory.name}/hf_debias"
os.environ["HF_DATASETS_CACHE"] = f"{_temporary_directory.name}/datasets"
os.environ["HF_METRICS_CACHE"] = f"{_temporary_directory.name}/metrics"
os.environ["HF_MODULES_CACHE"] = f"{_temporary_directory.name}/modules"
os.environ["HF_HUB_ETAG_TIMEOUT"] = os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] = "300"
os.environ["HF_HUB_OFFLINE"] = "0" if os.environ.get("HF_DEBIAS_TEST_WEIGHTS") else "1"
os.environ["OMP_NUM_THREADS"] = "1"
if not os.environ.get("HF_DEBIAS_TEST_GPU"):  # or a model trained in fp32 would be reloaded in bf16
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def seed_torch():
    """Make a test's random tensors independent of the tests that its process ran before."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def outside_data():
    """The directory of real samples, which is not part of the repository."""
    if not os.environ.get("HF_DEBIAS_TEST_DATA"):
        pytest.skip("HF_DEBIAS_TEST_DATA is not set")
    return Path(os.environ["HF_DEBIAS_TEST_DATA"])


@pytest.fixture(scope="session")
def real_processor_model(outside_data, tmp_path_factory):
    """A function from a family to the flags of a small random model that has the published model's processor."""
    import torch
    from huggingface_hub import constants, snapshot_download

    from tiny import real_processors

    def download_processor(repo_id):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            try:
                return snapshot_download(repo_id, allow_patterns=["*.json", "*.txt", "*.model"], ignore_patterns="*/*")
            except OSError as error:
                pytest.skip(f"The tokenizer of {repo_id} cannot be downloaded: {error}")

    model_files = outside_data / "model_files"
    blip2_files = model_files / "blip2-flan-t5-xl"
    builders = {
        "llava": lambda path: real_processors.build_chat_model(path, model_files / "llava-1.5-7b-hf"),
        "qwen2_vl": lambda path: real_processors.build_qwen2_vl(path, model_files / "qwen2-vl"),
        "qwen_vl": lambda path: real_processors.build_qwen_vl(path, model_files / "qwen-vl-chat"),
        "smolvlm": lambda path: real_processors.build_chat_model(
            path, download_processor("HuggingFaceTB/SmolVLM-256M-Instruct")
        ),
        "blip": lambda path: real_processors.build_blip(path, download_processor("Salesforce/blip-vqa-base")),
        "blip2_t5": lambda path: real_processors.build_blip2_t5(
            path, blip2_files, download_processor("google/flan-t5-small")
        ),
        "blip2_opt": lambda path: real_processors.build_blip2_opt(
            path, blip2_files, download_processor("FacebookAI/roberta-base")
        ),
    }

    @cache
    def build_model(family):
        torch.manual_seed(0)
        return builders[family](tmp_path_factory.mktemp(family) / "base")

    return build_model
