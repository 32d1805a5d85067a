"""A synthetic changed-prior dataset: one to three colored shapes, with color, presence and counting questions."""

import io
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datasets import DatasetDict
from PIL import Image, ImageDraw

from hf_debias.data import convert_to_table

IMAGE_SIZE = 320
SUPERSAMPLING = 2
COLORS = {
    "red": (220, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (245, 215, 30),
    "purple": (140, 60, 180),
    "orange": (250, 140, 20),
}
# Each shape's vertex count, and the relative radius of every second vertex.
SHAPES = {"circle": (64, 1.0), "square": (4, 1.0), "triangle": (3, 1.0), "star": (10, 0.45), "hexagon": (6, 1.0)}
MAJORITY_COLORS = dict(zip(SHAPES, COLORS, strict=False))
MAJORITY_PRESENT_SHAPES = ("circle", "triangle", "hexagon")
MAJORITY_COUNTS = {"How many objects are there?": 1, "How many shapes are there?": 2, "How many things can you see?": 3}
CALIBRATION_SCENE_COUNT = 5000


@dataclass
class Shape:
    """A shape in a scene.

    Attributes:
        name: A key of `SHAPES`.
        color: A key of `COLORS`.
        x: The horizontal position of the center, in pixels.
        y: The vertical position of the center, in pixels.
        radius: The outer radius, in pixels.
    """

    name: str
    color: str
    x: float
    y: float
    radius: float


def sample_scene(rng: random.Random, majority_color_probability: float) -> list[Shape]:
    """Sample one to three different shapes, each in a separate quadrant.

    Args:
        rng: The random number generator.
        majority_color_probability: The probability of using a shape's majority color instead of a random color.

    Returns:
        The shapes.
    """
    shape_count, quadrant_size = rng.randint(1, 3), IMAGE_SIZE // 2
    scene = []
    for name, quadrant in zip(rng.sample(list(SHAPES), shape_count), rng.sample(range(4), shape_count), strict=True):
        color = MAJORITY_COLORS[name] if rng.random() < majority_color_probability else rng.choice(list(COLORS))
        radius = rng.uniform(40, 64)
        x, y = (
            quadrant_size * grid_index + rng.uniform(radius + 4, quadrant_size - radius - 4)
            for grid_index in divmod(quadrant, 2)
        )
        scene.append(Shape(name, color, x, y, radius))
    return scene


def render_scene(scene: list[Shape]) -> bytes:
    """Render a scene on a white background.

    Args:
        scene: The shapes.

    Returns:
        The bytes of a PNG file.
    """
    image = Image.new("RGB", (IMAGE_SIZE * SUPERSAMPLING,) * 2, "white")
    for shape in scene:
        vertex_count, inner_radius_ratio = SHAPES[shape.name]
        start_angle = math.pi / 4 if shape.name == "square" else 0
        points = []
        for vertex_index in range(vertex_count):
            angle, distance = (
                start_angle + math.tau * vertex_index / vertex_count,
                shape.radius * (inner_radius_ratio if vertex_index % 2 else 1),
            )
            x, y = shape.x + distance * math.sin(angle), shape.y - distance * math.cos(angle)
            points.append((x * SUPERSAMPLING, y * SUPERSAMPLING))
        ImageDraw.Draw(image).polygon(points, fill=COLORS[shape.color])
    image.reduce(SUPERSAMPLING).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def generate_questions(scene: list[Shape]) -> Iterator[tuple[str, str, str]]:
    """Enumerate the questions that apply to a scene.

    Args:
        scene: The shapes.

    Yields:
        Each question, its answer, and its majority answer in the training split.
    """
    for shape in scene:
        yield f"What color is the {shape.name}?", shape.color, MAJORITY_COLORS[shape.name]
    for name in SHAPES:
        is_present = any(shape.name == name for shape in scene)
        yield f"Is there a {name}?", "yes" if is_present else "no", "yes" if name in MAJORITY_PRESENT_SHAPES else "no"
    for question, majority_answer in MAJORITY_COUNTS.items():
        yield question, str(len(scene)), str(majority_answer)


def compute_acceptance_probabilities(
    majority_color_probability: float, skew: float | None
) -> dict[tuple[str, str], float]:
    """Estimate the rejection sampling probabilities that give each question its target answer distribution.

    Args:
        majority_color_probability: As in `sample_scene`.
        skew: The target fraction of the majority answer, or `None` for a uniform distribution.

    Returns:
        The probability of accepting each (question, answer) pair.
    """
    rng = random.Random(0)
    unfiltered_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for _ in range(CALIBRATION_SCENE_COUNT):
        for question, answer, majority_answer in generate_questions(sample_scene(rng, majority_color_probability)):
            unfiltered_counts[question, majority_answer][answer] += 1
    probabilities: dict[tuple[str, str], float] = {}
    for (question, majority_answer), counts in unfiltered_counts.items():
        majority_fraction = skew or 1 / len(counts)
        target_fractions = {
            answer: majority_fraction if answer == majority_answer else (1 - majority_fraction) / (len(counts) - 1)
            for answer in counts
        }
        ratios = {answer: target_fractions[answer] / counts[answer] for answer in counts}
        probabilities |= {(question, answer): ratio / max(ratios.values()) for answer, ratio in ratios.items()}
    return probabilities


def generate_split(split: str, image_count: int, skew: float | None, seed: int) -> Any:
    """Generate one split, with at least one question per image.

    Args:
        split: The split name, which prefixes the ids and is part of the random seed.
        image_count: The number of images.
        skew: The target fraction of each question's majority answer, or `None` for a uniform distribution.
        seed: The random seed.

    Returns:
        The question table.
    """
    # Favoring the majority color leaves enough color questions after rejection sampling.
    majority_color_probability = 0.4 if skew else 0.0
    probabilities, rng = (
        compute_acceptance_probabilities(majority_color_probability, skew),
        random.Random(f"{split} {seed}"),
    )
    rows: list[dict[str, Any]] = []
    for image_index in range(image_count):
        accepted_questions: list[tuple[str, str]] = []
        while not accepted_questions:
            scene = sample_scene(rng, majority_color_probability)
            accepted_questions = [
                (text, answer)
                for text, answer, _ in generate_questions(scene)
                if rng.random() < probabilities[text, answer]
            ]
        image, image_id = render_scene(scene), f"{split}-{image_index}"
        rows += [
            {
                "image": image,
                "image_id": image_id,
                "question": text,
                "answers": [answer],
                "question_id": f"{image_id}-{question_index}",
                "question_type": text,
            }
            for question_index, (text, answer) in enumerate(accepted_questions)
        ]
    return convert_to_table(rows)


def load_scenes(
    train_images: int = 120, test_images: int = 60, validation_images: int = 0, skew: float | None = 0.9, seed: int = 0
) -> DatasetDict:
    """Generate the dataset. Outside the train split, each question's answers are uniformly distributed.

    Args:
        train_images: The number of images in the train split.
        test_images: The number of images in the test split.
        validation_images: The number of images in the validation split.
        skew: The target fraction of each question's majority answer in train, or `None` for a uniform distribution.
        seed: The random seed.

    Returns:
        The splits that have at least one image.
    """
    image_counts = {"train": train_images, "validation": validation_images, "test": test_images}
    return DatasetDict(
        {
            split: generate_split(split, image_count, skew if split == "train" else None, seed)
            for split, image_count in image_counts.items()
            if image_count
        }
    )
