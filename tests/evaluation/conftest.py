"""A small changed-prior dataset whose images determine the answers, and predictors that use or ignore the images."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageColor

from hf_debias.data import get_column, load_vqa
from hf_debias.evaluation import evaluate_vqa

COLORS = ("red", "green", "blue")


def write_split(directory, name, image_count, majority_fraction):
    rng, rows = random.Random(name), []
    for index in range(image_count):
        color = "red" if rng.random() < majority_fraction else rng.choice(COLORS[1:])
        is_wide = rng.random() < majority_fraction
        image = Image.new("RGB", (12 if is_wide else 8, 8), color)
        image.putpixel((7, 7), (index, len(name), 0))  # makes each file unique
        image.save(directory / f"{name}{index}.png")
        for question_type, question, answer in [
            ("color", "What color is it?", color),
            ("shape", "Is it wide?", "yes" if is_wide else "no"),
        ]:
            row = {"question_id": f"{name}{index}{question_type}", "image": f"{name}{index}.png", "question": question}
            rows.append(row | {"answer": answer, "question_type": question_type})
    path = directory / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def iterate_rows(table):
    return zip(*(get_column(table, name) for name in ("question_id", "question", "image")), strict=True)


def create_constant_predictor(color_answer, shape_answer):
    return lambda table: [
        {"question_id": question_id, "answer": color_answer if "color" in question else shape_answer}
        for question_id, question, _ in iterate_rows(table)
    ]


def predict_from_image(table):
    predictions = []
    for question_id, question, path in iterate_rows(table):
        with Image.open(path) as image:
            color = next(name for name in COLORS if ImageColor.getrgb(name) == image.getpixel((0, 0)))
            answer = color if "color" in question else "Yes." if image.width > image.height else "No."
        predictions.append({"question_id": question_id, "answer": answer})
    return predictions


@pytest.fixture(scope="session")
def evaluation_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation_data")
    files = {"train": write_split(directory, "train", 60, 0.9), "test": write_split(directory, "test", 60, 0.2)}
    return SimpleNamespace(
        **{f"{name}_file": path for name, path in files.items()},
        **{name: load_vqa(path)["train"] for name, path in files.items()},
        predict_from_image=predict_from_image,
        predict_majority_answer=create_constant_predictor("red", "yes"),
        predict_minority_answer=create_constant_predictor("green", "no"),
    )


@pytest.fixture
def write_json(tmp_path, monkeypatch):
    """Change to a temporary directory, and return a function that writes a JSON file in it."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps(content))
        return name

    return write


@pytest.fixture
def evaluate_answers():
    """Return a function that calls `evaluate_vqa` on columns. By default, each question has a different image."""

    def evaluate(references, answers, columns=None, details=None, **options):
        columns = {"question": ["What is it?"] * len(references), "image_id": list(range(len(references)))} | (
            columns or {}
        )
        rows = [
            {"answers": [reference] if isinstance(reference, str) else reference}
            | {name: columns[name][index] for name in columns}
            for index, reference in enumerate(references)
        ]
        predictions = [
            {"question_id": index, "answer": answer} | {name: values[index] for name, values in (details or {}).items()}
            for index, answer in enumerate(answers)
        ]
        return evaluate_vqa(rows, predictions, **options)

    return evaluate
