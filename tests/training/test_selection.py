import pytest

import runs
from hf_debias.training.checkpointing.selection import is_significantly_worse
from hf_debias.training.distributed.inference import compute_scores


def create_validation(score, interval):
    return {"accuracy": score, "intervals": {"accuracy": interval}}


@pytest.mark.parametrize(
    ("earlier", "latest", "expected"),
    [
        ((80, [70, 90]), (50, [40, 60]), True),
        ((80, [70, 90]), (75, [65, 85]), False),
        ((80, None), (50, None), False),
        ((2.5, [0, 7]), (0, [0, 0]), False),
        ((100, [100, 100]), (97.5, [93, 100]), False),
    ],
)
def test_is_significantly_worse_requires_each_score_outside_other_interval(earlier, latest, expected):
    history = [create_validation(*earlier), create_validation(*latest)]
    assert is_significantly_worse(history[-1], history, "accuracy") is expected


def test_last_checkpoint_is_kept_if_validation_is_too_small_for_interval(tmp_path, monkeypatch):
    def compute_decreasing_scores(*arguments):
        return compute_scores(*arguments) | {"balanced_accuracy": 90 - 3 * trainer.state.global_step}

    monkeypatch.setattr("hf_debias.training.evaluation_trainer.compute_scores", compute_decreasing_scores)
    trainer = runs.create_trainer(
        "updn", tmp_path, validation=runs.get_scenes()["test"], save_strategy="steps", eval_steps=1
    )
    trainer.train()
    assert trainer.state.best_global_step == trainer.state.global_step == 6
