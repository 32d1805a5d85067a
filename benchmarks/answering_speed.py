"""Measure the inference throughput of hf_debias against transformers' batched `generate`, at 5 questions per image.

    python benchmarks/answering_speed.py [--model llava | qwen2_vl | HUB_ID] [--size reduced]

A model with random weights never emits its stop token, so both implementations generate at most 3 tokens, about the
length of a VQA answer with its stop token. The feature cache starts empty. The time of `hf-debias predict` includes
starting Python and loading the model.
"""

import json
import subprocess
import sys

from harness import timing, workloads
from harness.baselines import BaselineRunner, find_fastest_batch_size
from harness.debias_training import clear_feature_cache
from harness.random_models import FAMILIES, FAMILY_OPTIONS, SIZES, save_random_model
from hf_debias import VQAModel

MAX_NEW_TOKENS = 3
QUESTIONS_PER_IMAGE = 5


def main() -> None:
    parser = timing.create_parser(__doc__)
    parser.add_argument("--model", default="llava")
    parser.add_argument("--size", choices=SIZES, default="7b" if timing.ON_GPU else "reduced")
    parser.add_argument("--images", type=int, default=200 if timing.ON_GPU else 24)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[8, 16, 32] if timing.ON_GPU else [1, 4, 12])
    args = parser.parse_args()

    with timing.start_benchmark("Interface", "Questions", "Images", "Questions/s", "Ratio") as directory:
        model_name, options = args.model, FAMILY_OPTIONS.get(args.model, {})
        if model_name in FAMILIES:
            model_name = save_random_model(directory / "model", model_name, args.size)
        runner = BaselineRunner(model_name, directory, **options)
        transformers_model = runner.load_model()
        baseline_rows = workloads.generate_rows(directory / "images", [1] * (128 if timing.ON_GPU else 12))
        runner.time_generation(transformers_model, baseline_rows[:1], 1, MAX_NEW_TOKENS)  # warm-up
        batch_size, baseline = find_fastest_batch_size(
            lambda size: runner.time_generation(transformers_model, baseline_rows, size, MAX_NEW_TOKENS),
            args.batch_sizes,
        )
        row_count = len(baseline_rows)
        timing.print_row(f"generate, batches of {batch_size}", row_count, row_count, baseline.throughput, None)
        transformers_model = None  # frees its memory

        model = VQAModel.from_pretrained(model_name, max_new_tokens=MAX_NEW_TOKENS, **options)
        flags = [f"--{name}={value}" for name, value in (options | {"max_new_tokens": MAX_NEW_TOKENS}).items()]

        def run_predict(rows: list[workloads.Row]) -> None:
            model.predict(rows[0]["image"], [row["question"] for row in rows])

        def run_predict_dataset(rows: list[workloads.Row]) -> None:
            model.predict_dataset(rows, progress=False)

        def run_predict_command(rows: list[workloads.Row]) -> None:
            dataset_path, output_path = directory / "questions.json", directory / "answers.json"
            dataset_path.write_text(json.dumps(rows))
            path_flags = [f"--model_name_or_path={model_name}", f"--dataset={dataset_path}", f"--output={output_path}"]
            subprocess.run(
                [sys.executable, "-m", "hf_debias", "predict", *path_flags, *flags], check=True, capture_output=True
            )

        run_predict_dataset(baseline_rows[:1])  # warm-up
        for interface, answer_rows, question_counts in [
            ("predict", run_predict, [QUESTIONS_PER_IMAGE]),
            ("predict_dataset", run_predict_dataset, [QUESTIONS_PER_IMAGE] * args.images),
            ("predict_dataset", run_predict_dataset, [1] * row_count),
            ("predict_dataset", run_predict_dataset, [200]),
            ("hf-debias predict", run_predict_command, [QUESTIONS_PER_IMAGE] * args.images),
        ]:
            rows = workloads.generate_rows(directory / "images", question_counts)
            clear_feature_cache()
            start_time = timing.read_clock()
            answer_rows(rows)
            throughput = len(rows) / (timing.read_clock() - start_time)
            timing.print_row(interface, len(rows), len(question_counts), throughput, throughput / baseline.throughput)


if __name__ == "__main__":
    main()
