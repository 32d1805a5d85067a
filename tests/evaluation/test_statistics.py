import pytest

from hf_debias.evaluation.statistics import factorize_labels


@pytest.mark.parametrize(
    ("first", "second"), [("b", "a"), (("a", "b"), ("a", None)), ("a", None), ("a\0b", "a\0c"), ("\ud83d", "\ud83e")]
)
def test_factorize_labels_distinguishes_two_labels(first, second):
    codes, distinct_labels = factorize_labels([first, second, first])
    assert (codes.tolist(), distinct_labels) == ([0, 1, 0], [first, second])
