"""Measure the training time that AUGI and BayesVQA add to a classifier, on cached features.

    python benchmarks/classifier_speed.py [--model updn] [--answers 3000]

The size of a method's heads grows with the number of answers, so the defaults are 3,000 (VQA v2) and 300 (a small
data set).
"""

from harness import timing, workloads
from harness.debias_training import create_trainer

IMAGE_COUNT = 20


def main() -> None:
    parser = timing.create_parser(__doc__)
    parser.add_argument("--model", default="updn")
    parser.add_argument("--answers", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--batch_size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    with timing.start_benchmark("Answers", "Method", "Questions/s", "Time over sft") as directory:
        question_count = args.batch_size * args.steps
        settings = {"per_device_train_batch_size": args.batch_size, "max_steps": args.steps, "method_settings": {}}
        rows = workloads.generate_rows(directory / "images", [question_count // IMAGE_COUNT + 1] * IMAGE_COUNT)

        def time_run(rows: list[workloads.Row], **overrides: object) -> float:
            trainer = create_trainer(args.model, rows, directory / "run", **settings | overrides)
            return timing.time_training(trainer).seconds

        time_run(rows, max_steps=1)  # fills the feature cache
        for answer_count in args.answers:
            rows = [row | {"answer": f"answer {index % answer_count}"} for index, row in enumerate(rows)]
            min_seconds: dict[str, float] = {}
            for method in ("sft", "augi", "bayesvqa") * args.repeats:
                seconds = time_run(rows, method=method)
                min_seconds[method] = min(seconds, min_seconds.get(method, seconds))
            for method, seconds in min_seconds.items():
                timing.print_row(answer_count, method, question_count / seconds, seconds / min_seconds["sft"])


if __name__ == "__main__":
    main()
