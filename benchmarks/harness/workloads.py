"""Synthetic images and questions whose sizes match those of VQA v2."""

import random
from pathlib import Path

import numpy as np
from PIL import Image

from hf_debias.data.priors.question_types import VQA_TYPES

Row = dict[str, str]
QUESTION_PREFIXES = sorted(VQA_TYPES)
WORDS = [f"{first}{middle}{last}" for first in "bcdfghjklm" for middle in "aeiou" for last in "bdgklmnprt"]
ANSWER_WORDS = WORDS[:100]
IMAGE_SIZE = 640, 480


def compute_question_counts(image_count: int, mean_count: float) -> list[int]:
    """Return each image's number of questions, with VQA's long-tailed distribution and a mean of `mean_count`.

    The minimum in VQA v2 is 3. VQA-CP retains about two thirds of the questions, so its minimum is 1.
    """
    min_count = 3 if mean_count > 5 else 1
    probabilities = (np.arange(image_count) + 0.5) / image_count
    quantiles = np.quantile(np.random.default_rng(0).gamma(0.6, size=100_000), probabilities)
    cumulative_counts = np.round(np.cumsum(quantiles) / quantiles.sum() * image_count * (mean_count - min_count))
    return (min_count + np.diff(cumulative_counts.astype(int), prepend=0)).tolist()


def generate_rows(image_directory: Path, question_counts: list[int]) -> list[Row]:
    """Write one image for each entry of `question_counts`, and return the questions in random order.

    As in VQA, a question has about 8 tokens including its question mark, and an answer has 1.3.
    """
    image_directory.mkdir(parents=True, exist_ok=True)
    rng, rows = random.Random(0), []
    for image_index, question_count in enumerate(question_counts):
        path = image_directory / f"{image_index}.jpg"
        if not path.exists():
            pixels = np.random.default_rng(image_index).integers(256, size=(60, 80, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize(IMAGE_SIZE).save(path, quality=90)
        for _ in range(question_count):
            question = " ".join([rng.choice(QUESTION_PREFIXES), *rng.choices(WORDS, k=rng.randint(2, 7))])
            answer = " ".join(rng.choices(ANSWER_WORDS, k=rng.choices([1, 2, 3], [78, 14, 8])[0]))
            rows.append({"image": str(path), "question": f"{question}?", "answer": answer})
    rng.shuffle(rows)
    return rows
