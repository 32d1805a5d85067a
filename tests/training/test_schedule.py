import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import runs
from hf_debias.training.distributed.inference import DistributedPredictor
from hf_debias.training.sampling.curriculum import Curriculum, CurriculumSettings
from hf_debias.training.sampling.schedule import GroupedBatchSampler, Schedule

DETERMINISTIC_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)
IMAGE_INDICES = st.lists(st.integers(1, 9), min_size=4, max_size=25).map(
    lambda sizes: np.repeat(np.arange(len(sizes)), sizes)
)


@DETERMINISTIC_SETTINGS
@given(IMAGE_INDICES, st.integers(1, 12))
def test_schedule_covers_each_question_once_per_epoch_grouped_by_image(groups, questions_per_step):
    steps_per_epoch = -(-len(groups) // questions_per_step)
    steps = Schedule(GroupedBatchSampler(groups, questions_per_step, seed=0), 2 * steps_per_epoch).steps
    for order in (np.concatenate(steps[:steps_per_epoch]), np.concatenate(steps[steps_per_epoch:])):
        assert sorted(order) == list(range(len(groups)))
        assert np.count_nonzero(np.diff(groups[order])) == groups.max()


@DETERMINISTIC_SETTINGS
@given(
    IMAGE_INDICES,
    st.integers(1, 2),
    st.integers(1, 2),
    st.floats(0.3, 4),
    st.floats(0, 1),
    st.booleans(),
    st.booleans(),
)
def test_curriculum_keeps_length_and_covers_every_question_in_last_stage(
    groups, questions_per_step, stages, exponent, start, is_tied, by_value
):
    length = 3 * -(-len(groups) // questions_per_step)
    curriculum_settings = CurriculumSettings(True, 0.1, 2 * stages, start, exponent)
    assume(length > 2 * stages + length // 3)
    curriculum = Curriculum(
        GroupedBatchSampler(groups, questions_per_step, 0),
        length,
        curriculum_settings,
        np.arange(len(groups)),
        by_value,
    )
    curriculum.plan_stages(np.zeros(len(groups)) if is_tied else np.random.default_rng(0).random(len(groups)))
    assert len(curriculum.steps) == length and all(map(len, curriculum.steps))
    assert {curriculum.get_stage(step) for step in range(length)} == set(range(2 * stages + 1))
    last_stage_steps = [
        step for index, step in enumerate(curriculum.steps) if curriculum.get_stage(index) == 2 * stages
    ]
    assert set(np.concatenate(last_stage_steps)) == set(range(len(groups)))


def test_curriculum_scores_difficulty_once_after_warmup_and_completes_lr_schedule(tmp_path, monkeypatch):
    scoring_steps, compute_difficulty = [], DistributedPredictor.compute_difficulty
    monkeypatch.setattr(
        DistributedPredictor,
        "compute_difficulty",
        lambda *arguments: scoring_steps.append(trainer.state.global_step) or compute_difficulty(*arguments),
    )
    trainer = runs.create_trainer(
        "updn", tmp_path, curriculum=True, curriculum_warmup=0.25, num_train_epochs=4, logging_steps=1
    )
    trainer.train()
    assert scoring_steps == [3]
    assert trainer.state.global_step == trainer.state.max_steps == 12
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    stages = [entry["curriculum_stage"] for entry in trainer.state.log_history if "loss" in entry]
    assert stages == sorted(stages) and stages[:4] == [0, 0, 0, 1] and stages[-1] == 4


@pytest.mark.parametrize("measure", ["prior", "uncertainty", "random"])
def test_curriculum_first_stage_has_easiest_questions(measure, tmp_path):
    trainer = runs.train_model("updn", tmp_path, curriculum=True, curriculum_difficulty=measure, num_train_epochs=4)
    schedule, prior = trainer.schedule, trainer.data.prior
    first_step_indices = schedule.steps[schedule.stage_starts[0]]
    assert (
        schedule.difficulty[first_step_indices].max() <= np.delete(schedule.difficulty, first_step_indices).min() + 1e-4
    )
    if measure == "prior":
        assert all(
            trainer.train_examples[index].answer
            == prior.get_majority_answer(trainer.train_examples[index].question_type)
            for index in first_step_indices
        )


def test_sampler_splits_few_images_between_steps():
    groups = np.repeat(np.arange(1000), 2 + np.random.default_rng(0).geometric(0.3, 1000))
    steps = Schedule(GroupedBatchSampler(groups, 16, seed=0), len(groups) // 16).steps
    group_count = sum(len(set(groups[step])) for step in steps)
    assert group_count < 1100  # an unaligned shuffle would split an image in nearly all of the 330 steps
    first_count, last_count = (
        sum(len(set(groups[step])) for step in step_range) for step_range in (steps[:80], steps[-80:])
    )
    assert 0.75 < first_count / last_count < 1.33  # large groups do not all move to the start


def test_schedule_ignores_seed_when_data_seed_is_zero(tmp_path):
    def get_first_step(**seeds):
        return runs.create_trainer("updn", tmp_path, **seeds).schedule.steps[0].tolist()

    assert get_first_step(seed=1, data_seed=0) == get_first_step(seed=2, data_seed=0) != get_first_step(seed=2)
