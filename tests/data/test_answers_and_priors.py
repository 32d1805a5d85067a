import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_debias.data import convert_to_table
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_answer_type, get_main_answers, get_most_frequent_forms, normalize_answer
from hf_debias.data.priors.question_types import GLOBAL_TYPE, VQA_TYPES
from hf_debias.errors import UserError

DETERMINISTIC_SETTINGS = settings(max_examples=100, derandomize=True, deadline=None, database=None)
TEXT = st.text("aZ09-.,'ßİǅéΣς猫の。ｶﾞกำि१٣¨´ﬁ½ \t\n\u00a0\u3000\u0301\u200b", max_size=10)
WORD = st.text("abcé5-+猫狗กขдя", min_size=1, max_size=4)


def build_table(*pairs):
    return convert_to_table([{"question": question, "answers": answers} for question, answers in pairs])


@DETERMINISTIC_SETTINGS
@given(TEXT)
def test_normalize_answer_is_idempotent(text):
    assert normalize_answer(normalize_answer(text)) == normalize_answer(text)


@DETERMINISTIC_SETTINGS
@given(st.lists(WORD, min_size=1, max_size=3), st.sampled_from(["  ", "\t", "\u00a0"]), st.sampled_from(".。 "))
def test_normalize_answer_ignores_case_unicode_form_whitespace_and_trailing_period(words, space, suffix):
    variant = unicodedata.normalize("NFD", space + space.join(words).upper() + suffix)
    assert normalize_answer(variant) == normalize_answer(" ".join(words))


@DETERMINISTIC_SETTINGS
@given(WORD, WORD)
def test_normalize_answer_keeps_words_distinct_in_any_script(first_text, second_text):
    assert (normalize_answer(first_text) == normalize_answer(second_text)) == (first_text == second_text)


@pytest.mark.parametrize(
    ("first_text", "second_text"),
    [("-5", "5"), ("1.5", "15"), ("A", ""), ("None", "0"), ("007", "7"), ("कि", "की"), (".", "")],
)
def test_normalize_answer_keeps_answers_distinct_that_official_normalization_merges(first_text, second_text):
    assert normalize_answer(first_text) != normalize_answer(second_text)


@settings(DETERMINISTIC_SETTINGS, max_examples=40)
@given(st.lists(st.lists(st.sampled_from(["a", "A.", "b", "B", "猫"]), max_size=5), min_size=1, max_size=6))
def test_get_main_answers_matches_per_row_reference_implementation(references):
    def get_main_answer(answers):
        normalized_answers = list(map(normalize_answer, answers))
        return max(sorted(set(normalized_answers)), key=normalized_answers.count, default="")

    table = build_table(*(("Q", answers) for answers in references))
    assert get_main_answers(table.select(range(len(table))[::-1])) == list(map(get_main_answer, references[::-1]))


def test_get_main_answers_is_correct_across_multiple_blocks():
    table = build_table(*(("Q", [str(row_index), "other", str(row_index)]) for row_index in range(2049)))
    assert get_main_answers(table) == list(map(str, range(2049)))


def test_get_most_frequent_forms_selects_most_frequent_surface_form():
    assert get_most_frequent_forms(build_table(("Q", ["ct", "CT", "CT", "mri"]))) == {"ct": "CT", "mri": "mri"}


def test_get_answer_type_classifies_yes_no_number_and_other():
    answers = ["Yes.", "no", "-2.5", "1,000", "Three", "٣", "None", "3 cm"]
    assert list(map(get_answer_type, answers)) == ["yes/no"] * 2 + ["number"] * 4 + ["other"] * 2


def test_answer_prior_backs_off_from_full_question_to_prefix_to_global_type():
    train = build_table(
        *[("Is the weld cracked?", "no")] * 6,
        *[("Is the weld rusty?", "yes")] * 4,
        *[(f"What colour is part {name}?", "red") for name in "ABC"],
        ("Why?", "heat"),
    )
    prior = AnswerPrior.fit(train)
    test_questions = ["is the weld RUSTY", "What colour is part Z?", "Is the weld wet?", "Where is it?"]
    types = prior.get_types(build_table(*((question, []) for question in test_questions)))
    assert types == ["is the weld rusty", "what colour is part", "is the weld", GLOBAL_TYPE]
    assert list(map(prior.get_counts, types)) == [
        {"yes": 4},
        {"red": 3},
        {"no": 6, "yes": 4},
        {"no": 6, "yes": 4, "red": 3, "heat": 1},
    ]


@pytest.mark.parametrize(("color_template", "count_template"), [("什么颜色的{}？", "有几个{}？"), ("สีอะไร{}", "มีกี่{}")])
def test_answer_prior_derives_types_in_unspaced_scripts(color_template, count_template):
    train = build_table(
        *((template.format(noun), template) for template in (color_template, count_template) for noun in "猫狗车")
    )
    prior = AnswerPrior.fit(train)
    types = prior.get_types(build_table((color_template.format("鸟"), []), (count_template.format("鸟"), [])))
    assert list(map(prior.get_majority_answer, types)) == [
        normalize_answer(color_template),
        normalize_answer(count_template),
    ]


def test_answer_prior_uses_vqa_types_when_data_is_labeled_with_them():
    prior = AnswerPrior.fit(
        convert_to_table([{"question": "How many cats?", "answer": "2", "question_type": "how many"}])
    )
    assert len(VQA_TYPES) == 65
    assert prior.get_types(build_table(("What color is the cat?", []), ("What's that?", []))) == [
        "what color is the",
        GLOBAL_TYPE,
    ]


def test_answer_prior_round_trips_through_save_and_load(write_file):
    prior = AnswerPrior.fit(build_table(*[("Is it 猫?", "はい")] * 2, *[("Is it red?", "no")] * 3))
    prior.save("prior.json")
    loaded_prior, test_questions = AnswerPrior.load("prior.json"), build_table(("Is it 猫?", []), ("Is it wet?", []))
    assert list(map(loaded_prior.get_counts, loaded_prior.get_types(test_questions))) == [
        {"はい": 2},
        {"no": 3, "はい": 2},
    ]
    with pytest.raises(UserError, match="not a saved answer prior"):
        AnswerPrior.load(write_file("prior.json", "{}"))
