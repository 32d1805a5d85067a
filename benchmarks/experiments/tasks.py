"""The experiments' data sets. Settings are tuned on the `validation` split, which is never trained on."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.fashion import BiasConfig, write_fashion_dataset
from hf_debias import load_vqa
from hf_debias.cli import main as run_command
from hf_debias.data.benchmarks import BENCHMARKS
from hf_debias.data.benchmarks.synthetic_scenes import load_scenes

FASHION_BIASES = {
    "fashion": BiasConfig(skew=0.85),
    "fashion-even": BiasConfig(),
    "fashion-shortcut": BiasConfig(shortcut=0.85),
    "fashion-same-skew": BiasConfig(skew=0.95, test_skew=0.95),
}
SCENE_SKEWS = {"scenes": 0.9, "scenes-even": None}
SCENE_IMAGE_COUNTS = {"train_images": 120, "validation_images": 60, "test_images": 235}


@dataclass
class Task:
    splits: Any
    features: str | None = None  # the directory of a region store
    protocol: str = "plain"


def load_task(name: str, args: argparse.Namespace) -> Task:
    data_directory: Path = args.output_dir / "data" / name
    is_written = (data_directory / "test.jsonl").exists()
    if name in SCENE_SKEWS:
        return Task(load_scenes(**SCENE_IMAGE_COUNTS, skew=SCENE_SKEWS[name]))
    if name in FASHION_BIASES:
        if not is_written:
            write_fashion_dataset(data_directory, args.fashion_mnist, FASHION_BIASES[name])
        return Task(load_vqa(data_directory), str(data_directory / "regions"))
    if name == "vqa-rad":
        if not is_written:
            run_command(["split", f"--dataset={args.vqa_rad}", f"--output_dir={data_directory}", "--overwrite"])
        return Task(load_vqa(data_directory))
    return Task(load_vqa(name, data_dir=args.data_dir), args.features, BENCHMARKS[name].protocol)
