"""Baselines that predict from the training prior, without the image."""

from collections.abc import Mapping, Sequence

from hf_debias.data.priors.answer_prior import AnswerPrior

_OPPOSITE_ANSWERS = {"yes": "no", "no": "yes"}


def predict_blind_answers(prior: AnswerPrior, question_types: Sequence[str]) -> dict[str, list[str]]:
    """Predict with each blind baseline.

    Args:
        prior: The training prior.
        question_types: The type of each question, as `prior` assigns it.

    Returns:
        One answer per question, under the keys `follow_prior` and `invert_prior`.
    """
    majority_answers = {name: prior.get_majority_answer(name) for name in set(question_types)}
    inverted_answers = {name: _get_inverted_answer(prior.get_counts(name)) for name in majority_answers}
    return {
        "follow_prior": [majority_answers[name] for name in question_types],
        "invert_prior": [inverted_answers[name] for name in question_types],
    }


def _get_inverted_answer(answer_counts: Mapping[str, int]) -> str:
    """Return the opposite of a majority "yes" or "no", and otherwise the second most frequent answer.

    `answer_counts` is in descending order. The least frequent answer usually occurs once, so predicting it would
    understate what inverting the prior can score.
    """
    majority_answer, *minority_answers = answer_counts
    return _OPPOSITE_ANSWERS.get(majority_answer) or (minority_answers[0] if minority_answers else majority_answer)


def compute_majority_mask(prior: AnswerPrior, question_types: Sequence[str], answers: Sequence[str]) -> list[bool]:
    """Mark the answers that follow the training prior.

    Args:
        prior: The training prior.
        question_types: The type of each question, as `prior` assigns it.
        answers: The main answer of each question.

    Returns:
        Whether each answer is the most frequent training answer of its type, including ties.
    """
    majority_answers = {}
    for name in set(question_types):
        answer_counts = prior.get_counts(name)
        max_frequency = max(answer_counts.values())
        majority_answers[name] = {answer for answer, frequency in answer_counts.items() if frequency == max_frequency}
    return [answer in majority_answers[name] for name, answer in zip(question_types, answers, strict=True)]
