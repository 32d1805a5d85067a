"""Detects a dataset's shortcuts before training, and measures a model's reliance on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from datasets import Dataset

from hf_debias.data import convert_to_table
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_main_answers, normalize_answer
from hf_debias.data.schema import get_arrow_column, get_column, get_optional_column
from hf_debias.data.splitting.clusters import compute_cluster_ids
from hf_debias.data.text import split_words
from hf_debias.data.text_limits import check_text_lengths
from hf_debias.errors import UserError, format_option
from hf_debias.evaluation.analysis.leaks import find_leaks
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.scoring.blind_baselines import predict_blind_answers
from hf_debias.evaluation.scoring.protocols import AnswerScorer, ScoringProtocol
from hf_debias.evaluation.scoring.runs import Run
from hf_debias.evaluation.statistics import compute_percentage_by_label, convert_to_percentage, factorize_labels

FOLD_COUNT = 5
# Cross-validation stops after this many questions, which estimate an accuracy to within one point.
TARGET_HELD_OUT_COUNT = 20_000
# A question type is a shortcut if the 95% Wilson lower bound of its majority answer's frequency exceeds this.
SHORTCUT_THRESHOLD = 0.6
MIN_QUESTIONS_FOR_SHORTCUT = 10
_NORMAL_QUANTILE = 1.96


def audit_dataset(
    splits: Mapping[str, Any], protocol: ScoringProtocol | None = None, skip_invalid: bool = False
) -> dict[str, Any]:
    """Find the question types that predict their answer, the blind baselines' scores, and leaks between splits.

    Args:
        splits: The tables by split name. The prior is fitted on `train`, or else on the first split with answers.
        protocol: The scoring protocol. The default is `plain`.
        skip_invalid: Whether to drop rows whose question or answer exceeds the length limit, instead of raising.

    Returns:
        The content of the JSON file that `hf-debias audit` writes.
    """
    tables = {
        name: check_text_lengths(convert_to_table(splits[name]), skip_invalid)
        for name in sorted(splits, key=lambda name: name != "train")
    }
    labeled_tables = {name: rows for name, table in tables.items() if len(rows := _select_labeled_rows(table))}
    if not labeled_tables:
        raise UserError(
            "The dataset has no answers to audit. Add an `answer` column, or load the dataset with "
            f"{format_option('answer_column')}."
        )
    prior_split = next(iter(labeled_tables))
    baselines, protocol = _BlindBaselines(labeled_tables[prior_split]), protocol or ScoringProtocol()
    answers = {name: get_main_answers(table) for name, table in labeled_tables.items()}
    answer_counts = {
        name: _count_answers_by_type(baselines.prior.get_types(table), answers[name])
        for name, table in labeled_tables.items()
    }
    type_statistics, prefix_shortcuts = _compute_type_statistics(answer_counts, prior_split), {}
    if prefix_prior := baselines.prefix_prior:
        answer_counts = {
            name: _count_answers_by_type(prefix_prior.get_types(_drop_question_types(table)), answers[name])
            for name, table in labeled_tables.items()
        }
        # A prefix that equals the name of one of the dataset's types is not listed again.
        type_names = {" ".join(split_words(name)) for name in type_statistics}
        prefix_shortcuts = {
            prefix: statistics
            for prefix, statistics in _compute_type_statistics(answer_counts, prior_split).items()
            if statistics["gives_answer_away"] and prefix not in type_names
        }
    baseline_scores = {
        name: _cross_validate(table, protocol) if name == prior_split else baselines.score_table(table, protocol)
        for name, table in labeled_tables.items()
    }
    audit = {
        "prior_split": prior_split,
        "splits": {
            name: {"n": len(table), "images": len(set(get_column(table, "image_id")))} for name, table in tables.items()
        },
        "question_types": type_statistics,
        "wordings": prefix_shortcuts,
        "blind_accuracy": {
            name: {baseline: convert_to_percentage(scores.mean()) for baseline, scores in split_scores.items()}
            for name, split_scores in baseline_scores.items()
        },
        "leaks": find_leaks(tables),
    }
    return {"verdict": " ".join(_generate_verdict_sentences(audit))} | audit


def _select_labeled_rows(table: Dataset) -> Dataset:
    reference_counts = get_arrow_column(table, "answers").combine_chunks().value_lengths().fill_null(0).to_numpy()
    return table if reference_counts.all() else table.select(np.flatnonzero(reference_counts))


def _count_answers_by_type(question_types: list[str], answers: list[str]) -> dict[str, Counter[str]]:
    answer_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (question_type, answer), frequency in Counter(zip(question_types, answers, strict=True)).items():
        answer_counts[question_type][answer] = frequency
    return dict(answer_counts)


def _compute_type_statistics(
    answer_counts: Mapping[str, dict[str, Counter[str]]], prior_split: str
) -> dict[str, dict[str, Any]]:
    """Describe the types of `prior_split`, in descending order of the Wilson lower bound, with small types last."""
    statistics, sort_keys = {}, {}
    for name, prior_counts in answer_counts[prior_split].items():
        question_count = prior_counts.total()
        top_answer, top_count = min(prior_counts.items(), key=lambda item: (-item[1], item[0]))
        if question_count >= MIN_QUESTIONS_FOR_SHORTCUT:
            lower_bound = _compute_wilson_lower_bound(top_count / question_count, question_count)
            sort_keys[name], is_shortcut = lower_bound, lower_bound > SHORTCUT_THRESHOLD
        else:
            sort_keys[name], is_shortcut = question_count - MIN_QUESTIONS_FOR_SHORTCUT, None
        counts_by_split = {split: by_type[name] for split, by_type in answer_counts.items() if name in by_type}
        entropy = sum(
            frequency / question_count * math.log2(question_count / frequency) for frequency in prior_counts.values()
        )
        statistics[name] = {
            "n": question_count,
            "top_answer": top_answer,
            "top_share": {
                split: convert_to_percentage(split_counts[top_answer] / split_counts.total())
                for split, split_counts in counts_by_split.items()
            },
            "entropy_bits": round(entropy, 2),
            "gives_answer_away": is_shortcut,
            "answers": {split: dict(split_counts.most_common()) for split, split_counts in counts_by_split.items()},
        }
    return {name: statistics[name] for name in sorted(statistics, key=lambda name: (-sort_keys[name], name))}


def _compute_wilson_lower_bound(fraction: float, sample_size: int) -> float:
    correction = _NORMAL_QUANTILE**2 / sample_size
    margin = math.sqrt(correction * fraction * (1 - fraction) + correction**2 / 4)
    return (fraction + correction / 2 - margin) / (1 + correction)


class _BlindBaselines:
    """The blind baselines, fitted on `train_table`."""

    def __init__(self, train_table: Dataset) -> None:
        self.prior = AnswerPrior.fit(train_table)
        # A dataset's types can be too coarse to reveal a shortcut, so a second prior is fitted on question prefixes.
        has_types = any(get_optional_column(train_table, "question_type"))
        self.prefix_prior = AnswerPrior.fit(_drop_question_types(train_table)) if has_types else None

    def score_table(self, table: Dataset, protocol: ScoringProtocol) -> dict[str, np.ndarray]:
        """Return each baseline's per-question scores on `table`."""
        predictions = predict_blind_answers(self.prior, self.prior.get_types(table))
        if self.prefix_prior:
            prefixes = self.prefix_prior.get_types(_drop_question_types(table))
            predictions["follow_wording"] = predict_blind_answers(self.prefix_prior, prefixes)["follow_prior"]
        scorer = AnswerScorer(get_arrow_column(table, "answers").combine_chunks(), protocol)
        return {baseline: scorer.score_answers(answers) for baseline, answers in predictions.items()}


def _drop_question_types(table: Dataset) -> Dataset:
    return table.select_columns([name for name in table.column_names if name != "question_type"])


def _cross_validate(table: Dataset, protocol: ScoringProtocol) -> dict[str, np.ndarray]:
    """Return each baseline's scores on held-out folds of clusters, or an empty dict if `table` has one cluster."""
    cluster_indices = factorize_labels(compute_cluster_ids(table))[0]
    fold_indices = np.random.default_rng(0).permutation(cluster_indices.max() + 1)[cluster_indices] % FOLD_COUNT
    fold_scores = defaultdict(list)
    for fold_index in np.unique(fold_indices) if cluster_indices.any() else ():
        is_held_out = fold_indices == fold_index
        train_table, held_out_table = (table.select(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
        for baseline, scores in _BlindBaselines(train_table).score_table(held_out_table, protocol).items():
            fold_scores[baseline].append(scores)
        if (fold_indices <= fold_index).sum() >= TARGET_HELD_OUT_COUNT:
            break
    return {baseline: np.concatenate(arrays) for baseline, arrays in fold_scores.items()}


def _generate_verdict_sentences(audit: Mapping[str, Any]) -> Iterator[str]:
    prior_split, types = audit["prior_split"], audit["question_types"]
    if shortcut_sizes := [statistics["n"] for statistics in types.values() if statistics["gives_answer_away"]]:
        question_count = sum(statistics["n"] for statistics in types.values())
        percentage = format_percentage(100 * sum(shortcut_sizes) / question_count, 0)
        verb = "gives its" if len(shortcut_sizes) == 1 else "give their"
        yield (
            f"{len(shortcut_sizes)} of {len(types)} question types, with {percentage}% of {prior_split}, "
            f"{verb} answer away."
        )
    else:
        yield f"No question type in {prior_split} clearly gives its answer away."
    if prefix_sizes := [statistics["n"] for statistics in audit["wordings"].values()]:
        yield (
            f"Wordings that give their answer away: {len(prefix_sizes):,}, "
            f"with {sum(prefix_sizes):,} questions of {prior_split}."
        )

    for split, scores in audit["blind_accuracy"].items():
        if not scores:
            continue
        majority_score = max(scores["follow_prior"], scores.get("follow_wording", 0))
        sentence = f"On {split}, a blind guesser scores {format_percentage(majority_score)}"
        inversion_clause = f" by following the prior and {format_percentage(scores['invert_prior'])} by inverting it"
        yield sentence + (inversion_clause if scores["invert_prior"] > majority_score else "") + "."

    for leak in audit["leaks"]:
        overlaps = {
            "images": (leak["shared_images"], leak["images"]),
            "questions": (leak["repeated_questions"], leak["questions"]),
        }
        clauses = [f"{len(ids):,} of {total:,} {name}" for name, (ids, total) in overlaps.items() if ids]
        clauses += [f"{len(leak['shared_groups']):,} of the groups"] * bool(leak["shared_groups"])
        if clauses:
            yield f"In {leak['to']}, {' and '.join(clauses)} are also in {leak['from']}."


def audit_model(run: Run) -> dict[str, dict[str, float | None]]:
    """Measure a model's reliance on the question text, by question type.

    Args:
        run: A result of `score_run` that includes the pass with mismatched images.

    Returns:
        For each type, `n` and the percentages `accuracy`, `mismatched_accuracy` and `same_answer`.
    """
    if run.mismatched_answers is None or run.mismatched_scores is None:
        raise UserError(f"The audit requires answers with mismatched images. {run.mismatch_skip_reason}")
    is_unchanged = [
        normalize_answer(answer) == normalize_answer(mismatched_answer)
        for answer, mismatched_answer in zip(run.answers, run.mismatched_answers, strict=True)
    ]
    question_types = run.evaluation_set.question_types
    columns = {"accuracy": run.scores, "mismatched_accuracy": run.mismatched_scores, "same_answer": is_unchanged}
    metrics = {key: compute_percentage_by_label(np.array(values), question_types) for key, values in columns.items()}
    type_sizes = Counter(question_types)
    return {
        name: {"n": type_sizes[name], **{key: percentages[name] for key, percentages in metrics.items()}}
        for name in metrics["accuracy"]
    }
