"""No key of a saved file is ignored, and no missing setting falls back to its current default."""

import json

import pytest

import runs
from hf_debias import UserError, VQAModel


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda manifest: manifest.update(extra=1), "unknown key 'extra'"),
        (lambda manifest: manifest.pop("answers_as"), "lacks the key 'answers_as'"),
        (lambda manifest: manifest["settings"].update(gate_type="mlp"), "unknown key 'gate_type'"),
        (lambda manifest: manifest["settings"].pop("gate"), "lacks the key 'gate'"),
        (lambda manifest: manifest["backbone"].update(depth=3), "unknown key 'depth'"),
        (lambda manifest: manifest["backbone"]["options"].update(max_pixels=9), "unknown key 'max_pixels'"),
    ],
)
def test_from_pretrained_rejects_unknown_or_missing_key(edit_manifest, message, tmp_path):
    runs.create_trainer("llava", tmp_path / "run", method="augi").model.save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved" / "hf_debias.json"
    edit_manifest(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=message):
        VQAModel.from_pretrained(path.parent)
