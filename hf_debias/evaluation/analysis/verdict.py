"""Converts a run's metrics to a conclusion and warnings in prose."""

from collections.abc import Iterator
from typing import Any

from hf_debias.errors import format_option
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.scoring.run_info import RunInfo

VERBOSE_WARNING_PERCENTAGE = 10
BASELINE_DESCRIPTIONS = {"follow_prior": "follows the training prior", "invert_prior": "inverts the training prior"}


def build_verdict(scores: dict[str, Any], info: RunInfo) -> dict[str, Any]:
    """Decide whether a model uses the image.

    Args:
        scores: The metrics of `summarize`.
        info: The model's metadata.

    Returns:
        `uses_image`, which is None if undetermined, and `verdict`: that conclusion in prose, followed by warnings.
    """
    uses_image, conclusion = _build_conclusion(scores)
    return {"verdict": " ".join([conclusion, *_generate_warnings(scores, info)]), "uses_image": uses_image}


def format_difference(difference: float, interval: list[float] | None) -> str:
    """Format a difference of two percentages.

    Args:
        difference: The difference in percentage points.
        interval: Its 95% confidence interval, if any.

    Returns:
        Text such as "+5.0 points (95% interval +2.0 to +8.0)".
    """
    interval_text = f" (95% interval {interval[0]:+.1f} to {interval[1]:+.1f})" if interval else ""
    return f"{difference:+.1f} points{interval_text}"


def format_strength_advice() -> str:
    """Format the advice for a debiased model that lost accuracy.

    Returns:
        A sentence that names the option `debias_strength`.
    """
    return f"If the skew is real where the model will be used, train with a lower {format_option('debias_strength')}."


def describe_stronger_baseline(baseline_metrics: dict[str, Any] | None, accuracy: float) -> str | None:
    """Describe the best blind baseline, if the model does not exceed it.

    Args:
        baseline_metrics: The result of `compute_baseline_metrics`.
        accuracy: The model's accuracy in percent.

    Returns:
        The first clause of a sentence, or None if no baseline has a nonzero accuracy of at least `accuracy`.
    """
    candidates = ((metrics["accuracy"], name) for name, metrics in (baseline_metrics or {}).items())
    score, name = max(candidates, default=(0, ""))
    if not score or score < accuracy:
        return None
    return f"A blind guesser that {BASELINE_DESCRIPTIONS[name]} scores {format_percentage(score)} in plain accuracy"


def _build_conclusion(scores: dict[str, Any]) -> tuple[bool | None, str]:
    balanced_accuracy, chance_level = scores["balanced_accuracy"], scores["chance_balanced_accuracy"]
    if balanced_accuracy is None:
        has_only_long_answers = not scores["counts"].get("short_answer_accuracy", 1)
        label, metric = ("Token F1", "long_answer_f1") if has_only_long_answers else ("Accuracy", "accuracy")
        score_text = f"{label} is {format_percentage(scores[metric])}"
        cause = (
            "every answer is long free text" if has_only_long_answers else "no question type has two different answers"
        )
        return None, f"{score_text}, but this data cannot show whether the image is used: {cause}."

    accuracy_text = (
        f"balanced accuracy is {format_percentage(balanced_accuracy)} where chance is {format_percentage(chance_level)}"
    )
    lower_bound = (scores["intervals"]["balanced_accuracy"] or [balanced_accuracy])[0]
    if scores["grounding_gain"] is None:
        baseline_metrics = (scores["blind_baselines"] or {}).values()
        blind_score = max([chance_level, *(metrics["balanced_accuracy"] for metrics in baseline_metrics)])
        if lower_bound <= blind_score:
            if blind_score > chance_level + 0.05:
                accuracy_text += f", and a blind guesser reaches {format_percentage(blind_score)}"
            return None, f"These answers show no sign of using the image: {accuracy_text}."
        return None, (
            f"These answers beat chance, which a question's wording alone may do: {accuracy_text}. "
            "Only the grounding gain, which was not measured, shows whether they come from the image."
        )

    gain_interval = scores["intervals"]["grounding_gain"]
    gain_text = format_difference(scores["grounding_gain"], gain_interval)
    if scores["mismatched_images"]["same_answer"] == 100:
        return False, (
            "The model does not use the image: it gives the same answers with mismatched images, "
            f"so it has no grounding gain, and {accuracy_text}."
        )
    if not gain_interval:
        return None, f"The grounding gain is {gain_text}, with no interval to tell it from luck, and {accuracy_text}."
    if gain_interval[0] > 0 and lower_bound <= chance_level:
        return None, (
            f"The image helps the model, but too little to set it apart from blind guessing: {accuracy_text}, "
            f"with a grounding gain of {gain_text}."
        )
    if gain_interval[0] > 0:
        return True, f"The model uses the image: its grounding gain is {gain_text}, and {accuracy_text}."
    return (
        False,
        f"There is no evidence that the model uses the image: its grounding gain is {gain_text}, and {accuracy_text}.",
    )


def _generate_warnings(scores: dict[str, Any], info: RunInfo) -> Iterator[str]:
    accuracy, intervals = scores["accuracy"], scores["intervals"]
    if trained_count := scores["trained_questions_kept"]:
        yield (
            f"The model was trained on {trained_count:,} of these {scores['n']:,} questions, so the scores flatter it."
        )
    if excluded_count := scores["trained_questions_left_out"]:
        yield f"Questions that the model was trained on are left out: {excluded_count:,}."
    if repeated_count := scores["trained_questions_repeated"]:
        yield (
            "Questions that repeat a training question on the same image, under another id, are scored: "
            f"{repeated_count:,}."
        )
    if baseline_text := describe_stronger_baseline(scores["blind_baselines"], accuracy):
        yield f"{baseline_text}, against the model's {format_percentage(accuracy)}."

    majority_interval, minority_interval = intervals.get("accuracy_with_prior"), intervals.get("accuracy_against_prior")
    if majority_interval and minority_interval:
        accuracy_text = (
            f"{format_percentage(scores['accuracy_with_prior'])} on answers that follow the training prior and "
            f"{format_percentage(scores['accuracy_against_prior'])} on those that go against it"
        )
        if majority_interval[0] > minority_interval[1]:
            yield f"The model does better on the usual answer: it scores {accuracy_text}."
        elif minority_interval[0] > majority_interval[1]:
            yield f"The model avoids the usual answer: it scores {accuracy_text}."
            if info.is_debiased:
                yield format_strength_advice()

    if truncated_count := scores["truncated"]:
        yield f"Answers cut short by the generation limit ({format_option('max_new_tokens')}): {truncated_count:,}."
    if unreachable_percentage := scores["unreachable_answers"]:
        yield f"The model cannot output the answer to {format_percentage(unreachable_percentage)}% of these questions."
    if empty_count := scores["empty_answers"]:
        yield f"Empty answers, which count as wrong (predict them again if they failed): {empty_count:,}."
    if scores["wordy_answers"] >= VERBOSE_WARNING_PERCENTAGE:
        percentage = format_percentage(scores["wordy_answers"], 0)
        yield f"{percentage}% of answers count as wrong but hold the right words among others: ask for short answers."
