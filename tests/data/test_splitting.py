import random
import shutil
from itertools import combinations

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hf_debias.data import convert_to_table, get_column
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.splitting.clusters import compute_cluster_ids
from hf_debias.data.splitting.holdout import split_validation_set
from hf_debias.data.splitting.prior_shift import compute_prior_shifts, create_splits
from hf_debias.errors import UserError

DETERMINISTIC_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None, database=None)
SEEDS = st.integers(0, 1000)
ANSWERS = {"Is it cracked?": ["no", "yes"], "What colour?": ["red", "green", "blue"], "How many?": list("1234")}


def generate_table(image_count, seed, patient_count=0):
    rng = random.Random(seed)
    return convert_to_table(
        {
            "image": f"{image_index}.png",
            "question": question,
            "answer": rng.choices(ANSWERS[question], weights=[4, 3, 2, 1][: len(ANSWERS[question])])[0],
            "group": image_index % patient_count if patient_count else None,
        }
        for image_index in range(image_count)
        for question in rng.sample(sorted(ANSWERS), rng.randint(1, 3))
    )


def are_disjoint(splits, name):
    return not any(
        set(get_column(first_split, name)) & set(get_column(second_split, name))
        for first_split, second_split in combinations(splits, 2)
    )


def get_question_ids(splits):
    return [get_column(split, "question_id") for split in splits]


def compute_mean_shift(splits, name):
    shifts = compute_prior_shifts(AnswerPrior.fit(splits["train"]), splits[name])
    return sum(prior_shift.distance * prior_shift.question_count for prior_shift in shifts) / len(splits[name])


@DETERMINISTIC_SETTINGS
@given(
    image_count=st.integers(3, 40),
    seed=SEEDS,
    patient_count=st.sampled_from([0, 3, 7]),
    test_fraction=st.sampled_from([0.01, 0.3, 0.8]),
    keep_priors=st.booleans(),
    share_images=st.booleans(),
)
def test_create_splits_partitions_questions_by_image_and_group(image_count, seed, patient_count, **options):
    table = generate_table(image_count, seed, patient_count)
    splits = create_splits(table, seed=seed, **options)
    assert list(splits) == ["train", "validation", "test"]
    assert sorted(sum(get_question_ids(splits.values()), [])) == list(range(len(table)))
    assert options["share_images"] or are_disjoint(splits.values(), "image")
    assert not patient_count or are_disjoint(splits.values(), "group")
    assert get_question_ids(create_splits(table, seed=seed, **options).values()) == get_question_ids(splits.values())


@settings(DETERMINISTIC_SETTINGS, max_examples=8)
@given(SEEDS)
def test_create_splits_shifts_only_test_priors_unless_keep_priors(seed):
    table = generate_table(300, seed)
    shifted_splits, matched_splits = create_splits(table, seed=seed), create_splits(table, seed=seed, keep_priors=True)
    assert compute_mean_shift(shifted_splits, "test") > 0.4
    assert (
        max(
            compute_mean_shift(shifted_splits, "validation"),
            compute_mean_shift(matched_splits, "test"),
            compute_mean_shift(matched_splits, "validation"),
        )
        < 0.1
    )
    for splits in (shifted_splits, matched_splits):
        assert [len(split) / len(table) for split in splits.values()] == pytest.approx([0.6, 0.1, 0.3], abs=0.03)
    train, test = ({(row["question"], *row["answers"]) for row in shifted_splits[name]} for name in ("train", "test"))
    assert test <= train


def test_create_splits_differs_between_seeds():
    table = generate_table(60, 0)
    assert get_question_ids(create_splits(table, seed=0).values()) != get_question_ids(
        create_splits(table, seed=1).values()
    )


def test_create_splits_increases_shift_and_logs_count_with_drop_conflicts(caplog):
    table = generate_table(300, 0)
    splits = create_splits(table, drop_conflicts=True)
    assert compute_mean_shift(splits, "test") > compute_mean_shift(create_splits(table), "test")
    assert f"Dropped {len(table) - sum(splits.num_rows.values())} questions" in caplog.text


@pytest.mark.parametrize(
    ("patient_count", "options", "message"),
    [(2, {}, "3 splits require at least 3 distinct images or groups"), (0, {"test_fraction": 0.95}, "sum below 1")],
)
def test_create_splits_raises_on_infeasible_request(patient_count, options, message):
    with pytest.raises(UserError, match=message):
        create_splits(generate_table(10, 0, patient_count), **options)


@DETERMINISTIC_SETTINGS
@given(st.integers(2, 40), SEEDS, st.sampled_from([0, 5]), st.sampled_from([0.1, 0.5, 0.99]))
def test_split_validation_set_selects_entire_clusters_regardless_of_row_order(
    image_count, seed, patient_count, fraction
):
    table = generate_table(image_count, seed, patient_count)
    train, validation = split_validation_set(table, fraction)
    assume(validation is not None)
    assert len(train) and len(validation) <= round(fraction * len(table))
    assert sorted(sum(get_question_ids([train, validation]), [])) == list(range(len(table)))
    assert are_disjoint([train, validation], "group" if patient_count else "image")
    assert set(*get_question_ids(split_validation_set(table.shuffle(seed), fraction)[1:])) == set(
        *get_question_ids([validation])
    )


def test_compute_cluster_ids_links_image_copies_and_groups_transitively(write_image):
    shutil.copy(write_image("a.bmp"), "copy.bmp")
    write_image("b.bmp", 1), write_image("same size.bmp", 2)
    patient_by_image = {"a.bmp": "", "copy.bmp": "P", "b.bmp": "p", "same size.bmp": ""}
    table = convert_to_table(
        [{"image": name, "question": "Q", "group": group} for name, group in patient_by_image.items()]
    )
    assert compute_cluster_ids(table) == ["a.bmp", "a.bmp", "a.bmp", "same size.bmp"]
    assert compute_cluster_ids(table.remove_columns("group")) == ["a.bmp", "a.bmp", "b.bmp", "same size.bmp"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [{}, {"drop_conflicts": True}, {"share_images": True}, {"test_fraction": 0.5, "validation_fraction": 0.2}],
)
@pytest.mark.parametrize(("rare_count", "has_other_questions"), [(30, False), (30, True), (1, True)])
def test_create_splits_keeps_half_in_train_when_answer_is_rare(rare_count, has_other_questions, options, seed):
    answers = ["yes"] * rare_count + ["no"] * (600 - rare_count)
    rows = [{"image": f"{index}.png", "question": "Leaking?", "answer": text} for index, text in enumerate(answers)]
    if has_other_questions:  # Their answer targets favor assigning the rare answer's images to test.
        rows += [
            {"image": f"{index}.png", "question": question, "answer": "a" if index < 200 else "b"}
            for index in range(600)
            for question in ("Which side?", "What grade?")
        ]
    splits = create_splits(convert_to_table(rows), seed=seed, **options)
    assert get_column(splits["train"], "answers").count(["yes"]) >= rare_count / 2
    assert len(splits["test"]) / len(rows) == pytest.approx(options.get("test_fraction", 0.3), abs=0.05)
    assert not has_other_questions or compute_mean_shift(splits, "test") > 0.15


def test_create_splits_fills_test_and_warns_when_train_minimums_are_infeasible(caplog):
    rows = [{"image": f"{index}.png", "question": "Which part?", "answer": index % 20} for index in range(200)]
    splits = create_splits(convert_to_table(rows), test_fraction=0.8, validation_fraction=0)
    assert len(splits["test"]) >= 128
    assert "of the 10 'which part' questions" in caplog.text
