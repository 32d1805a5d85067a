"""Time the scoring of a VQA v2-sized validation set against a direct per-question loop of the official algorithm.

    python benchmarks/scoring_speed.py [--questions 214354] [--repeats 3]

The data is generated with the shape of VQA v2: ten references per question, unanimous for a third of the questions,
5.3 questions per image, 65 types and a long tail of answers. Each implementation starts from its native in-memory
representation, with empty caches.
"""

import argparse
import itertools
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from datasets import Dataset

from hf_debias.data.priors.answers import normalize_answer
from hf_debias.data.schema import create_table, get_arrow_column
from hf_debias.evaluation import evaluate_vqa
from hf_debias.evaluation.scoring import official
from hf_debias.evaluation.scoring.protocols import AnswerScorer, ScoringProtocol

DISTINCT_ANSWER_COUNT = 150_000
COMMA_IN_NUMBER, PERIOD = re.compile(r"\d,\d"), re.compile(r"\.(?!\d)")


def generate_data(question_count: int) -> tuple[dict[str, list[Any]], list[dict[str, Any]]]:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 8))) for _ in range(8000)]
    open_answers = [
        rng.choice("     -,").join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(DISTINCT_ANSWER_COUNT)
    ]
    cumulative_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(open_answers) + 1)))
    closed_answers = {"yes/no": ["yes", "no"], "number": [*map(str, range(20)), "two", "none", "1,000"]}

    def sample_answers(answer_type: str, size: int) -> list[str]:
        return (
            rng.choices(closed_answers[answer_type], k=size)
            if answer_type in closed_answers
            else rng.choices(open_answers, cum_weights=cumulative_weights, k=size)
        )

    answer_types = rng.choices(["yes/no", "number", "other"], [38, 13, 49], k=question_count)
    answers = []
    for answer_type in answer_types:
        disagreement_count = 0 if rng.random() < 0.25 else rng.randint(1, 7)
        answers.append(
            sample_answers(answer_type, 1) * (10 - disagreement_count) + sample_answers(answer_type, disagreement_count)
        )
    columns = {
        "question_id": list(range(question_count)),
        "image": [None] * question_count,
        "image_id": [str(int(index / 5.3)) for index in range(question_count)],
        "question": [f"What is {' '.join(rng.choices(words, k=4))}?" for _ in range(question_count)],
        "question_type": [f"type {rng.randrange(65)}" for _ in range(question_count)],
        "answer_type": answer_types,
        "answers": answers,
    }
    formatters = [str, str, str, str.capitalize, "{}.".format, "the {}".format]
    predictions = [
        {"question_id": index, "answer": rng.choice(formatters)(rng.choice(answers[index]))}
        for index in range(question_count)
    ]
    return columns, predictions


def normalize_directly(answer: str) -> str:
    """Normalize `answer` as the official evaluator does: one pass per punctuation character, then one per word."""
    text = answer
    for character in official.PUNCTUATION:
        is_deleted = f"{character} " in answer or f" {character}" in answer or COMMA_IN_NUMBER.search(answer)
        text = text.replace(character, "" if is_deleted else " ")
    return official.normalize_words(PERIOD.sub("", text, count=official.MAX_PERIODS_DELETED))


def score_directly(references: list[str], answer: str) -> float:
    references, answer = (
        [official.normalize_whitespace(reference) for reference in references],
        official.normalize_whitespace(answer),
    )
    if len(set(references)) > 1:
        references, answer = [normalize_directly(reference) for reference in references], normalize_directly(answer)
    reference_subsets = (references[:index] + references[index + 1 :] for index in range(len(references)))
    return sum(min(1, subset.count(answer) / 3) for subset in reference_subsets) / len(references)


def run_direct_loop(columns: dict[str, list[Any]], predictions: list[dict[str, Any]]) -> float:
    answers_by_id = {prediction["question_id"]: prediction["answer"] for prediction in predictions}
    scores = defaultdict(list)
    rows = zip(*(columns[name] for name in ("question_id", "answers", "question_type", "answer_type")), strict=True)
    for question_id, references, *types in rows:
        score = score_directly(references, answers_by_id[question_id])
        for name in ("overall", *types):
            scores[name].append(score)
    return {name: round(100 * fmean(values), 2) for name, values in scores.items()}["overall"]


def run_answer_scorer(table: Dataset, predictions: list[dict[str, Any]]) -> float:
    scorer = AnswerScorer(get_arrow_column(table, "answers").combine_chunks(), ScoringProtocol("official"))
    return round(100 * scorer.score_answers([prediction["answer"] for prediction in predictions]).mean(), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=int, default=214_354)
    parser.add_argument("--repeats", type=int, default=3, help="The fastest is reported.")
    args = parser.parse_args()
    columns, predictions = generate_data(args.questions)
    table = create_table(columns)

    def run_evaluation(**options: Any) -> float:
        return evaluate_vqa(table, predictions, protocol="official", **options)["accuracy"]

    implementations: dict[str, Callable[[], float]] = {
        "direct loop": lambda: run_direct_loop(columns, predictions),
        "per-question scores": lambda: run_answer_scorer(table, predictions),
        "evaluate_vqa, no intervals": lambda: run_evaluation(resamples=0),
        "evaluate_vqa, 1,000 resamples": run_evaluation,
    }
    seconds, accuracies = defaultdict(list), {}
    for _, (name, compute_accuracy) in itertools.product(range(args.repeats), implementations.items()):
        normalize_answer.cache_clear()
        official.normalize_submission_answer.cache_clear()
        start = time.perf_counter()
        accuracies[name] = compute_accuracy()
        seconds[name].append(time.perf_counter() - start)

    print(f"{args.questions:,} questions, {len({*itertools.chain(*columns['answers'])}):,} distinct references")
    for name, times in seconds.items():
        ratio = min(seconds["direct loop"]) / min(times)
        print(f"{name:32}{min(times):7.2f} s{ratio:7.1f}x   accuracy {accuracies[name]:.2f}")
    if len(set(accuracies.values())) > 1:
        raise SystemExit("The accuracies differ.")


if __name__ == "__main__":
    main()
