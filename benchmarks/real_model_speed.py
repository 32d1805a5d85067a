"""Time three epochs of AUGI on a real model and data set, from an empty feature cache, against plain fine-tuning.

    python benchmarks/real_model_speed.py --model HuggingFaceTB/SmolVLM-256M-Instruct --dataset vqa-rad

It trains on the questions of 30 randomly sampled training images. A baseline's time per question is the same in every
epoch, so it is measured on a sample of the questions, before and after the AUGI run.
"""

import random
from collections import defaultdict

from harness import timing
from harness.baselines import BaselineRunner
from harness.debias_training import add_offset_prior_flag, time_cold_cache_training
from hf_debias import load_vqa
from hf_debias.data import get_column


def main() -> None:
    parser = timing.create_parser(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--images", type=int, default=30)
    parser.add_argument("--baseline_questions", type=int, default=128 if timing.ON_GPU else 8)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[8, 16, 32] if timing.ON_GPU else [1, 4, 8])
    add_offset_prior_flag(parser)
    args = parser.parse_args()

    table, rng = load_vqa(args.dataset)["train"], random.Random(0)
    selected_images = rng.sample(sorted(set(get_column(table, "image"))), args.images)
    rows = [
        {"image": image, "question": question, "answer": answers[0]}
        for image, question, answers in zip(
            *(get_column(table, name) for name in ("image", "question", "answers")), strict=True
        )
        if image in selected_images
    ]
    with timing.start_benchmark("Trainer", "Questions", *timing.SPEED_COLUMNS) as directory:
        runner = BaselineRunner(args.model, directory / "baseline")
        baseline_rows = rng.choices(rows, k=args.baseline_questions)
        baseline_runs = list(runner.time_trainers(baseline_rows, args.batch_sizes))
        augi_run = time_cold_cache_training(args.model, rows, directory / "run", args.offset_prior, num_train_epochs=3)
        baseline_runs += runner.time_trainers(baseline_rows, args.batch_sizes)
        measurements = defaultdict(list)
        for name, measurement in [*baseline_runs, ("hf_debias augi", augi_run)]:
            measurements[name, measurement.question_count].append(measurement)
        timing.print_fastest_runs(measurements)


if __name__ == "__main__":
    main()
