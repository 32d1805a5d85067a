"""Records this release's saved files for `test_formats.py`. Run it once for each new format version.

    PYTHONPATH=tests python tests/saved/record.py

Never change or remove the directory of an earlier version: later releases must load it.
"""

import json
import os
import shutil
from pathlib import Path

from PIL import Image

import runs
from hf_debias import VQAModel, load_vqa
from hf_debias.cli import main
from hf_debias.serialization.manifest import FORMAT_VERSION
from tiny import llava, lxmert


def write_questions():
    rows = []
    for row in runs.get_scenes()["train"].select(range(8)):
        Image.open(row["image"]).resize((48, 48)).save(name := f"{row['image_id']}.png")
        rows.append({"image": name, "question": row["question"], "answer": row["answers"][0]})
    Path("questions.json").write_text(json.dumps(rows, indent=1))


def record_models(directory):
    write_questions()
    generator, classifier = llava.build_model(Path("base-llava")), lxmert.build_model(Path("base-lxmert"))
    main(["features", "--dataset=questions.json", f"--feature_model={classifier['feature_model']}", "--output=regions"])
    small_classifier = {
        "model_name_or_path": "updn",
        "features": "regions",
        "word_embeddings": "random",
        "hidden_size": 8,
    }
    common_options = {"dataset": "questions.json", "validation_fraction": 0, "max_steps": 2, "learning_rate": 0.05}
    classifier |= {"method": "bayesvqa", "delta_hidden_size": 4, "save_strategy": "no"}
    options_by_model = {
        "generator": generator | {"lora_r": 2, "method": "augi", "save_steps": 1},
        "pretrained-classifier": classifier | {"lora_r": 2},
        "small-classifier": small_classifier | {"method": "augi", "save_strategy": "no"},
    }
    expected = {}
    for name, model_options in options_by_model.items():
        flags = runs.format_flags(runs.QUIET | common_options | model_options | {"output_dir": name})
        main(["train", *flags])
        answers = VQAModel.from_pretrained(name).predict_dataset(load_vqa("questions.json")["train"])
        expected[name] = {
            "flags": flags,
            "answers": [{key: row[key] for key in ("answer", "confidence")} for row in answers],
        }
    Path("expected.json").write_text(json.dumps(expected, indent=1))

    shutil.rmtree("generator/checkpoint-2")
    for card_path in Path().rglob("README.md"):
        card_path.unlink()
    for path in Path().rglob("*.json"):  # make the paths relative
        path.write_text(path.read_text().replace(f"{directory}/", ""))


if __name__ == "__main__":
    output_directory = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}")
    output_directory.mkdir()
    os.chdir(output_directory)
    record_models(output_directory)
