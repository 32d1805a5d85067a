"""Measure the effect of debiasing: train and score the runs of each named study, and write its results file.

    python benchmarks/debiasing.py scenes-smolvlm fashion

An interrupted study resumes, and processes with the same --output_dir divide the runs among them. A finished run is
never repeated, so pass a new --output_dir after a change to the library.
"""

import argparse
import json
from pathlib import Path

from experiments.papers import PAPER_EXPERIMENTS
from experiments.queue import run_experiment
from experiments.results import format_markdown
from experiments.studies import STUDIES

ALL_STUDIES = STUDIES | {"papers": PAPER_EXPERIMENTS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=ALL_STUDIES)
    parser.add_argument("--split", default="test", choices=["validation", "test"], help="Tune on validation only.")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/debiasing"), help="For data and models.")
    parser.add_argument("--results_dir", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--fashion_mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--vqa_rad", default="vqa-rad", help="VQA-RAD's JSON file. Default: download it.")
    parser.add_argument("--data_dir", help="papers: the directory of the benchmarks' files. Default: download them.")
    parser.add_argument("--features", help="papers: a directory of bottom-up features, for the region classifiers.")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    for study in args.studies:
        results = [run_experiment(experiment, args) for experiment in ALL_STUDIES[study]]
        args.results_dir.mkdir(parents=True, exist_ok=True)
        file_stem = study if args.split == "test" else f"{study}-{args.split}"
        (args.results_dir / f"{file_stem}.json").write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
        for result in results:
            print(f"\n{result['model']} on {result['task']}, {result['questions']:,} questions\n")
            print(format_markdown(result))


if __name__ == "__main__":
    main()
