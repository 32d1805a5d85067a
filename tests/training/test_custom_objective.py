import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import runs
import tiny
from hf_debias import UserError, VQAModel

EXAMPLE = re.search(r"```python\n(.*?)```", (runs.ROOT / "docs" / "extending.md").read_text(), re.S)[1]


def test_documented_objective_trains_in_two_processes_resumes_and_loads_without_source_file(tmp_path):
    (source_file := tmp_path / "giveaway.py").write_text(EXAMPLE)
    data = runs.write_jsonl(runs.get_scenes()["train"], tmp_path / "data.jsonl")
    settings = (
        tiny.get_model_options("updn")
        | runs.QUIET
        | {"dataset": data, "method": f"{source_file}:Giveaway", "discount": 0.8}
    )
    settings |= {"per_device_train_batch_size": 4, "max_steps": 6, "save_steps": 4, "validation_fraction": 0}
    command = (
        "-m",
        "hf_debias",
        "train",
        *runs.format_flags(settings),
        "--logging_steps=1",
        "--resume_from_checkpoint=true",
    )
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    runs.launch_two_processes(*command, f"--output_dir={uninterrupted}")
    assert (uninterrupted / "checkpoint-4" / "rng_state_1.pth").exists()
    shutil.copytree(uninterrupted / "checkpoint-4", resumed / "checkpoint-4")
    assert "Resuming from" in runs.launch_two_processes(*command, f"--output_dir={resumed}").stderr

    for name in ("model.safetensors", "debias_heads.safetensors"):
        torch.testing.assert_close(load_file(resumed / name), load_file(uninterrupted / name), rtol=0, atol=0)
    checkpoint_heads, final_heads = (
        load_file(directory / "debias_heads.safetensors")
        for directory in (uninterrupted / "checkpoint-4", uninterrupted)
    )
    assert not checkpoint_heads["detector.weight"].equal(final_heads["detector.weight"])
    assert json.loads((uninterrupted / "hf_debias.json").read_text())["settings"]["discount"] == 0.8
    assert "loss_detector" in json.loads((uninterrupted / "trainer_state.json").read_text())["log_history"][0]

    source_file.unlink()
    model = VQAModel.from_pretrained(resumed)
    assert model.method == "giveaway.py:Giveaway"
    assert (
        model.predict(runs.get_scenes()["test"][0]["image"], "Is there a star?") in model.backbone.vocabularies.answers
    )


def test_documented_objective_trains_and_reloads_on_generator(tmp_path):
    (source_file := tmp_path / "giveaway.py").write_text(EXAMPLE)
    trainer = runs.train_model(
        "llava", tmp_path / "run", method=f"{source_file}:Giveaway", method_settings={"discount": 0.8}
    )
    table = runs.get_scenes()["test"]
    runs.assert_same_answers(
        VQAModel.from_pretrained(tmp_path / "run").predict_dataset(table), trainer.model.predict_dataset(table)
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def forward(self, p): return {'odd': p.cross_entropy(p.joint.logits) / 0}", "'odd' is inf at step 1"),
        (
            "def forward(self, p): return {'mean': p.cross_entropy(p.joint.logits).mean()}",
            "'mean'.*one value per question",
        ),
        ("def scores(self, p): return -p.joint.logits", "overrides scores"),
    ],
)
def test_train_raises_user_error_for_invalid_objective(body, message, tmp_path):
    (source_file := tmp_path / "custom.py").write_text(
        f"from hf_debias import Objective\nclass Custom(Objective):\n    {body}\n"
    )
    with pytest.raises(UserError, match=message):
        runs.train_model("updn", tmp_path / "run", method=f"{source_file}:Custom")
    assert not (tmp_path / "run" / "model.safetensors").exists()
