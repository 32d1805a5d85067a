"""Measure the time and memory to prepare a data set of VQA v2's size and layout, with a cold and a warm cache.

    python benchmarks/data_loading.py               # 10% of the size, then the full size
    python benchmarks/data_loading.py --scale 0.1

Each measurement is a new process, imports included. It loads the benchmark, validates the text, holds out a validation
split, and fits the answer prior and the answers' surface forms. Image files are compared but not decoded. The last
measurement runs the trainer's data preparation instead.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

QUESTION_COUNT, IMAGE_COUNT, ANSWER_COUNT, WORD_COUNT = 443_757, 82_783, 160_000, 12_000


def generate_dataset(data_directory: Path, scale: float) -> None:
    from hf_debias.data.priors.question_types import VQA_TYPES

    rng, question_types = random.Random(0), sorted(VQA_TYPES)
    image_count, image_directory = round(IMAGE_COUNT * scale), data_directory / "train2014"
    image_directory.mkdir()
    for image_id in range(image_count):
        # Placeholders that are never decoded. Most have the same size as another file, so most must be hashed.
        (image_directory / f"COCO_train2014_{image_id:012}.jpg").write_bytes(rng.randbytes(rng.randint(100, 4000)))
    answers = [f"answer {rank}" for rank in range(round(ANSWER_COUNT * scale))]
    cumulative_zipf_weights = list(accumulate(1 / rank for rank in range(1, len(answers) + 1)))
    with (
        (data_directory / "v2_OpenEnded_mscoco_train2014_questions.json").open("w") as questions_file,
        (data_directory / "v2_mscoco_train2014_annotations.json").open("w") as annotations_file,
    ):
        questions_file.write('{"data_subtype": "train2014", "questions": [')
        annotations_file.write('{"data_subtype": "train2014", "annotations": [')
        for index in range(round(QUESTION_COUNT * scale)):
            ids = {"image_id": index % image_count, "question_id": index % image_count * 1000 + index // image_count}
            question_type, separator = rng.choice(question_types), ", " if index else ""
            words = " ".join(f"w{rng.randrange(WORD_COUNT)}" for _ in range(3))
            candidates = rng.choices(answers, cum_weights=cumulative_zipf_weights, k=4)
            references = [
                {"answer": answer, "answer_confidence": "yes", "answer_id": answer_id}
                for answer_id, answer in enumerate(rng.choices(candidates, weights=(6, 2, 1, 1), k=10), start=1)
            ]
            labels = {"question_type": question_type, "answer_type": "other", "multiple_choice_answer": candidates[0]}
            questions_file.write(separator + json.dumps(ids | {"question": f"{question_type.capitalize()} {words}?"}))
            annotations_file.write(separator + json.dumps(ids | labels | {"answers": references}))
        questions_file.write("]}")
        annotations_file.write("]}")


def prepare_table(data_directory: Path) -> None:
    from hf_debias.data import convert_to_table, load_vqa
    from hf_debias.data.priors.answer_prior import AnswerPrior
    from hf_debias.data.priors.answers import get_most_frequent_forms
    from hf_debias.data.splitting.holdout import split_validation_set
    from hf_debias.data.validation import validate_table

    table = validate_table(convert_to_table(load_vqa("vqa-v2", data_dir=data_directory)["train"]), need_images=False)
    train_table, _ = split_validation_set(table, 0.01)
    AnswerPrior.fit(train_table).get_types(train_table)
    get_most_frequent_forms(train_table)


def prepare_training_data(data_directory: Path) -> None:
    """Run the trainer's equivalent of `prepare_table`, which also imports torch, and labels and hashes the rows."""
    from hf_debias import DebiasConfig, load_vqa
    from hf_debias.training.sampling.dataset import TrainingData

    table = load_vqa("vqa-v2", data_dir=data_directory)["train"]
    data = TrainingData.prepare(table, None, DebiasConfig(), need_images=False)
    data.create_labeled_examples(data.train, "generator")
    data.compute_fingerprint()


STAGES = {"table": prepare_table, "trainer": prepare_training_data}


def measure_stage(stage: str, data_directory: Path, cache_directory: Path) -> str:
    """Run `STAGES[stage]` in a subprocess, and format its wall-clock time, CPU time and peak memory."""
    environment = os.environ | {"HF_DEBIAS_CACHE": str(cache_directory), "HF_HUB_OFFLINE": "1"}
    start_time = time.perf_counter()
    command = [sys.executable, __file__, f"--stage={stage}", f"--data_dir={data_directory}"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        error_output = process.stderr.read().decode()
        _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        sys.exit(error_output)
    seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    return f"{seconds:5.1f} s ({cpu_seconds:.1f} s of CPU), {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--stage", choices=STAGES, help=argparse.SUPPRESS)
    parser.add_argument("--data_dir", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        STAGES[args.stage](args.data_dir)
        return
    for scale in args.scale:
        with tempfile.TemporaryDirectory() as data_directory, tempfile.TemporaryDirectory() as cache_directory:
            generate_dataset(Path(data_directory), scale)
            megabytes = sum(path.stat().st_size for path in Path(data_directory).glob("*.json")) / 1e6
            question_count, image_count = round(QUESTION_COUNT * scale), round(IMAGE_COUNT * scale)
            print(f"{question_count:,} questions, {image_count:,} images, {megabytes:.0f} MB of JSON")
            for label, stage in [("cold cache", "table"), ("warm cache", "table"), ("warm cache, trainer", "trainer")]:
                print(f"  {label}: {measure_stage(stage, Path(data_directory), Path(cache_directory))}", flush=True)


if __name__ == "__main__":
    main()
