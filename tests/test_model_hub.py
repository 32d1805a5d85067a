"""`VQAModel`'s Hub interface, against a mock Hub."""

import pickle
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import ModelCard, constants
from transformers.utils.hub import hf_api

import runs
import tiny
from hf_debias import UserError, VQAModel
from mock_hub import TOKEN, MockHubServer


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub with a private base model, and a client that has no stored token."""
    with MockHubServer() as server, monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default-cache"))
        for client in (hf_api(), huggingface_hub.hf_api.api):
            patch.setattr(client, "endpoint", server.url)
        base = Path(tiny.get_model_options("llava")["model_name_or_path"])
        server.files["me/base"], server.private["me/base"] = (
            {file.name: file.read_bytes() for file in base.iterdir()},
            True,
        )
        yield server


def test_pushed_model_loads_with_token_revision_and_cache_dir(hub, tmp_path):
    model = runs.randomize_lora_weights(runs.create_trainer("llava", tmp_path / "run").model)
    commit = model.push_to_hub("adapter", token=TOKEN, hub_base_model="me/base")
    assert hub.private["me/adapter"]
    assert ModelCard(hub.files["me/adapter"]["README.md"].decode()).data.base_model == "me/base"
    assert not any(str(tmp_path).encode() in content for content in hub.files["me/adapter"].values())

    with pytest.raises(UserError, match="or an accessible Hub model"):
        VQAModel.from_pretrained("me/adapter", cache_dir=tmp_path / "cache")
    with pytest.raises(UserError, match="no-such-branch"):
        VQAModel.from_pretrained("me/adapter", token=TOKEN, revision="no-such-branch", cache_dir=tmp_path / "cache")
    loaded = VQAModel.from_pretrained("me/adapter", token=TOKEN, revision=commit.oid, cache_dir=tmp_path / "cache")
    table = runs.get_scenes()["test"]
    runs.assert_same_answers(loaded.predict_dataset(table), model.predict_dataset(table))
    assert {path.name for path in (tmp_path / "cache").glob("models--*")} == {"models--me--adapter", "models--me--base"}
    assert not list((tmp_path / "default-cache").glob("*/snapshots/*/*"))
    assert loaded.device == torch.device("cpu")
    assert loaded.processor.chat_template == model.processor.chat_template
    assert TOKEN.encode() not in pickle.dumps(loaded.backbone.options)


def test_push_to_hub_refuses_public_repository_by_default(hub, tmp_path):
    hub.files["me/public"] = {}
    model = runs.create_trainer("llava", tmp_path / "run").model
    with pytest.raises(UserError, match="is public.*`private=False`"):
        model.push_to_hub("me/public", token=TOKEN)
    assert hub.commits == []


def test_push_to_hub_withholds_rare_words_of_classifier(hub, tmp_path):
    rows = runs.get_scenes()["train"].to_list()
    rows[0]["question"] = "Is Quimby here?"
    model = runs.create_trainer("updn", tmp_path / "run", rows).model
    assert "quimby" in model.backbone.vocabularies.words.words
    model.push_to_hub("classifier", token=TOKEN)
    assert not any(b"quimby" in content for content in hub.files["me/classifier"].values())
