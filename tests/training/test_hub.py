"""Pushes and loads in subprocesses, which read the mock Hub's endpoint on import. test_push.py runs in-process."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import runs
import tiny
from hf_debias import VQAModel
from hf_debias.data import get_column
from mock_hub import MockHubServer


@pytest.fixture
def hub(tmp_path):
    with MockHubServer() as server:
        server.environment["HF_HOME"] = str(tmp_path / "home")
        base = Path(tiny.get_model_options("llava")["model_name_or_path"])
        server.files["maker/tiny-llava"] = {file.name: file.read_bytes() for file in base.iterdir()}
        yield server


def run_train_command(hub, directory, model, *flags, **environment):
    data = runs.write_jsonl(runs.get_scenes()["train"], directory / "secret-name.jsonl")
    settings = runs.QUIET | {"dataset": data, "output_dir": directory / "run", "model_name_or_path": model}
    settings |= {"learning_rate": 0.01, "per_device_train_batch_size": 8, "validation_fraction": 0.3}
    return runs.run_python(
        "-m", "hf_debias", "train", *runs.format_flags(settings), *flags, **hub.environment | environment
    )


def test_pushed_adapter_gives_same_answer_through_each_card_snippet(hub, tmp_path):
    run_train_command(hub, tmp_path, "maker/tiny-llava", "--prepare_only")
    assert not (tmp_path / "run" / "hf_debias.json").exists()
    run_train_command(hub, tmp_path, "maker/tiny-llava", "--method=augi", HF_HUB_OFFLINE="1")
    (tmp_path / "run" / "report.html").write_text("What color is the circle?")
    run_train_command(
        hub, tmp_path, "maker/tiny-llava", "--method=augi", "--resume_from_checkpoint=true", "--push_to_hub"
    )

    assert hub.private == {"me/run": True}
    assert {"adapter_model.safetensors", "debias_heads.safetensors", "tokenizer.json"} < hub.files["me/run"].keys()
    assert "report.html" not in hub.files["me/run"]
    card = ModelCard(hub.files["me/run"]["README.md"].decode())
    assert card.data.base_model == "maker/tiny-llava"
    assert f"at revision `{0:040x}`" in card.text
    assert json.loads(hub.files["me/run"]["adapter_config.json"])["revision"] == f"{0:040x}"
    assert card.text.strip().startswith("# me/run\n")
    assert "Adaptive Causal Debiasing" in card.text
    best_accuracy = max(
        entry["accuracy"] for entry in json.loads((tmp_path / "run/validation_history.json").read_text())
    )
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}["accuracy"] <= round(
        best_accuracy, 2
    )

    shutil.copy(get_column(runs.get_scenes()["test"], "image")[0], tmp_path / "photo.jpg")
    library_snippet, transformers_snippet = re.findall(r"```python\n(.*?)```", card.text, re.S)
    peft_snippet = transformers_snippet.replace(
        """AutoModelForImageTextToText.from_pretrained('me/run', dtype="float32")""",
        "PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained('maker/tiny-llava'), 'me/run')",
    )
    assert peft_snippet != transformers_snippet
    program = f"import sys\nfrom peft import PeftModel\n{transformers_snippet}{peft_snippet}"
    program += f"assert 'hf_debias' not in sys.modules\n{library_snippet}"
    clean_environment = hub.environment | {"HF_HOME": str(tmp_path / "another-home")}
    answers = runs.run_python("-c", program, cwd=tmp_path, **clean_environment).stdout.splitlines()
    local_model = VQAModel.from_pretrained(
        tmp_path / "run", base_model=tiny.get_model_options("llava")["model_name_or_path"]
    )
    assert answers == [local_model.predict(tmp_path / "photo.jpg", "What color is the banana?")] * 3
