"""Measure the training throughput of hf_debias against plain fine-tuning with TRL and with `transformers.Trainer`.

    python benchmarks/training_speed.py [--family llava] [--size reduced] [--cases 5.4 3.6 ...]

All use the same weights, LoRA, precision and prompt, and no activation checkpointing. A baseline's throughput does not
depend on the number of questions per image, so it is measured at 1. Ratios are relative to the fastest baseline run.
"""

from collections import defaultdict

from harness import timing, workloads
from harness.baselines import BaselineRunner
from harness.debias_training import add_offset_prior_flag, time_cold_cache_training
from harness.random_models import FAMILIES, FAMILY_OPTIONS, SIZES, save_random_model

# Name -> the mean number of questions per image, whether that number is long-tailed as in VQA, and config settings.
CASES = {
    "5.4": (5.4, True, {}),
    "3.6": (3.6, True, {}),
    "1": (1, False, {}),
    "100": (100, False, {}),
    "3.6-curriculum": (3.6, True, {"curriculum": True, "num_train_epochs": 3}),
    "5.4-bayesvqa": (5.4, True, {"method": "bayesvqa"}),
    "3.6-bayesvqa": (3.6, True, {"method": "bayesvqa"}),
    "1-bayesvqa": (1, False, {"method": "bayesvqa"}),
    "5.4-instruction-first": (5.4, True, {"prompt": "Answer the question using a single word or phrase.\n{question}"}),
    "5.4-sft": (5.4, True, {"method": "sft"}),
}
GPU_CASES = {
    "5.4-checkpointed": (5.4, True, {"activation_checkpointing": True}),
    "5.4-nf4": (5.4, True, {"load_in_4bit": True, "activation_checkpointing": True}),
}


def main() -> None:
    parser = timing.create_parser(__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="llava")
    parser.add_argument("--size", choices=SIZES, default="7b" if timing.ON_GPU else "reduced")
    cases = CASES | GPU_CASES
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases if timing.ON_GPU else CASES))
    parser.add_argument("--images", type=int, default=100 if timing.ON_GPU else 30)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[4, 8, 16] if timing.ON_GPU else [1, 2, 4])
    parser.add_argument("--repeats", type=int, default=3)
    add_offset_prior_flag(parser)
    args = parser.parse_args()

    with timing.start_benchmark("Trainer", "Questions an image", *timing.SPEED_COLUMNS) as directory:
        model_name = save_random_model(directory / "model", args.family, args.size)
        options = FAMILY_OPTIONS[args.family]
        runner, measurements = BaselineRunner(model_name, directory / "baseline", **options), defaultdict(list)
        baseline_rows = workloads.generate_rows(directory / "images", [1] * (192 if timing.ON_GPU else 8))
        for _ in range(args.repeats):
            for name, measurement in runner.time_trainers(baseline_rows, args.batch_sizes):
                measurements[name, "any"].append(measurement)
            for case in args.cases:
                mean_count, is_long_tailed, settings = cases[case]
                image_count = args.images if mean_count < 10 else max(args.images // 10, 1)
                if is_long_tailed:
                    question_counts = workloads.compute_question_counts(image_count, mean_count)
                else:
                    question_counts = [mean_count] * image_count
                rows = workloads.generate_rows(directory / "images", question_counts)
                measurement = time_cold_cache_training(
                    model_name, rows, directory / "run", args.offset_prior, **options, **settings
                )
                name = f"hf_debias {case.partition('-')[2] or 'augi'}"
                measurements[name, f"{len(rows) / image_count:.1f}"].append(measurement)
        timing.print_fastest_runs(measurements)


if __name__ == "__main__":
    main()
