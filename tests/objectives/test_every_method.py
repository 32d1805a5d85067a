import pytest
import torch

import runs
from hf_debias import UserError
from hf_debias.objectives import METHODS
from hf_debias.objectives.running_statistics import RunningStatistics

VARIANTS = [
    *[(method, {}) for method in METHODS],
    ("augi", {"as_printed": True}),
    ("augi", {"uncertainty": "ensemble", "uncertainty_branch": "vision", "gate": "mlp"}),
    ("augi", {"uncertainty": "margin", "uncertainty_branch": "question", "offset_prior": "blind"}),
    ("bayesvqa", {"as_printed": True}),
    ("bayesvqa", {"contrastive": True, "base_loss": "plain", "answer_gate": False}),
    ("bayesvqa", {"cross_modal": False, "likelihood": "gaussian"}),
    ("cfvqa", {"fusion": "harmonic", "vision_weight": 0.0}),
    ("cfvqa", {"fusion": "rubi"}),
]
CLASSIFIER_VARIANTS = [("augi", {"vision_gate": 1.0}), ("augi", {"fusion": "sum"})]
BACKBONE_TYPES = {"llava": "generator", "updn": "classifier"}
parametrize_variants = pytest.mark.parametrize(
    ("backbone", "method", "settings"),
    [
        pytest.param(backbone, method, settings, id="-".join([backbone, method, *settings]))
        for backbone in BACKBONE_TYPES
        for method, settings in VARIANTS + CLASSIFIER_VARIANTS * (backbone == "updn")
        if runs.is_method_supported(backbone, method)
    ],
)


@parametrize_variants
def test_backward_gives_nonzero_gradient_for_every_trainable_parameter(backbone, method, settings, tmp_path):
    # The contrastive term is zero until a unimodal branch predicts some answers correctly.
    step_count = 60 if "contrastive" in settings else 2
    trainer = runs.train_model(
        backbone, tmp_path, method=method, method_settings=settings, max_steps=step_count, learning_rate=0.01
    )
    rows = trainer.model.create_planner().group_by_image(trainer.train_examples)
    losses, _ = trainer.model.train()(trainer.collator(rows, trainer.model.objective.needs))
    sum(losses.values()).mean().backward()
    trainable_parameters = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    assert [name for name, weight in trainable_parameters.items() if weight.grad is None or not weight.grad.any()] == []


@parametrize_variants
def test_training_stays_finite_with_batch_size_1_in_bf16(backbone, method, settings, tmp_path):
    training_arguments = {"per_device_train_batch_size": 1, "max_steps": 4, "bf16": True}
    trainer = runs.train_model(backbone, tmp_path, method=method, method_settings=settings, **training_arguments)
    assert trainer.accelerator.mixed_precision == "bf16"
    assert all(
        weight.isfinite().all() and weight.dtype == torch.float32
        for weight in runs.get_trained_weights(trainer.model).values()
    )
    assert 0 < trainer.model.predict(trainer.train_examples[0].image, "Is it?").confidence <= 1


@parametrize_variants
@pytest.mark.parametrize("question_count", [1, 7])
def test_objective_stays_finite_with_logits_of_50(
    backbone, method, settings, question_count, make_objective, make_pathways
):
    objective = make_objective(method, BACKBONE_TYPES[backbone], **settings)
    for logit_scale in (1.0, 50.0, 50.0):  # the first large logits use statistics from small logits
        pathways = make_pathways(BACKBONE_TYPES[backbone], question_count, logit_scale)
        loss = sum(objective(pathways).values()).mean()
        inputs = [pathways.joint.logits, pathways.question.logits, pathways.vision.logits]
        inputs += [weight for weight in objective.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
        assert loss.isfinite()
        assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)
        assert objective.scores(pathways).softmax(-1).isfinite().all()
        for module in objective.modules():
            if isinstance(module, RunningStatistics):
                module.commit(lambda sums: sums)
    assert pathways.joint.logits.abs().max() == 50


@pytest.mark.parametrize("method", ["cfvqa", "pwvqa", "rubi", "lmh", "rmlvqa"])
def test_trainer_rejects_classifier_method_for_generator_before_loading_weights(method, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')  # the directory has no weights
    with pytest.raises(UserError, match=f"'{method}' does not support a generator.*augi"):
        runs.create_trainer({"model_name_or_path": str(tmp_path)}, tmp_path / "run", method=method)


@pytest.mark.parametrize(("backbone", "method"), [("llava", "augi"), ("llava", "bayesvqa"), ("updn", "augi")])
def test_training_equals_sft_with_zero_debias_strength(backbone, method, tmp_path):
    sft_trainer = runs.train_model(backbone, tmp_path / "sft")
    zero_strength_trainer = runs.train_model(backbone, tmp_path / "zero_strength", method=method, debias_strength=0)
    torch.testing.assert_close(
        runs.get_trained_weights(zero_strength_trainer.model), runs.get_trained_weights(sft_trainer.model)
    )
