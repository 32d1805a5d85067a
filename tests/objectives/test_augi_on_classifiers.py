"""The default form of AUGI on a classifier: an offset in training, and a fitted subtraction at inference."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from hf_debias.pathways import Branch, Labels


@pytest.mark.parametrize("offset_prior", ["counted", "blind"])
def test_classifier_augi_loss_adds_prior_offset(offset_prior, make_objective, make_pathways):
    augi, pathways = make_objective("augi", debias_strength=0.5, offset_prior=offset_prior), make_pathways()
    k, q, label_ids = pathways.joint.logits, pathways.question.logits, pathways.labels.classes
    losses = augi(pathways)
    prior = pathways.prior if offset_prior == "counted" else q.softmax(-1)
    assert_close(losses["answer"].mean(), cross_entropy(k + 0.5 * (prior + 0.02).log(), label_ids))
    assert_close(losses["question"].mean(), cross_entropy(q, label_ids))
    assert torch.autograd.grad(losses["answer"].sum(), q, allow_unused=True) == (None,)


def test_classifier_augi_adds_vision_logits_to_prior_with_vision_gate(make_objective, make_pathways):
    augi, pathways = make_objective("augi", vision_gate=0.5, offset_prior="blind"), make_pathways()
    k, q, v = pathways.joint.logits, pathways.question.logits, pathways.vision.logits
    losses, label_ids = augi(pathways), pathways.labels.classes
    assert_close(losses["answer"].mean(), cross_entropy(k + ((q + 0.5 * v).softmax(-1) + 0.02).log(), label_ids))
    assert_close(losses["vision"].mean(), cross_entropy(q + v, label_ids))


def test_classifier_augi_scores_equal_joint_logits_without_calibration(make_objective, make_pathways):
    pathways = make_pathways()
    assert_close(make_objective("augi", plausibility=0).scores(pathways), pathways.joint.logits)


def test_classifier_augi_predicts_plausible_answer_with_large_residual_scale(make_objective, make_pathways):
    augi, pathways = make_objective("augi"), make_pathways(question_count=1)
    augi.residual_prior_scale.fill_(5)
    pathways.joint.logits = torch.tensor([[3.0, 0, 0, 0, 0, 0]]) - 3 * (torch.arange(6) > 1)
    pathways.question.logits = torch.tensor([[3.0, 1, -20, -20, -20, -20]])
    assert augi.scores(pathways).argmax() == 1


def create_skewed_validation_batch(make_pathways, question_count, residual_scale):
    """Return two classes at a 9:1 ratio. The joint logits are the log-likelihood plus `residual_scale * log(prior)`."""
    pathways, prior = (
        make_pathways(question_count=question_count),
        torch.tensor([0.9, 0.1, 0, 0, 0, 0]).expand(question_count, -1),
    )
    label_ids = (torch.arange(question_count) % 10 == 0).long()
    soft_targets = torch.eye(6)[label_ids]
    logits = (soft_targets + torch.randn(question_count, 6) + residual_scale * (prior + 0.02).log()).masked_fill(
        prior == 0, -30
    )
    hidden_states = pathways.joint.hidden.detach()
    joint, question = Branch(hidden_states, logits), Branch(hidden_states, (prior + 1e-9).log())
    labels = Labels(label_ids, soft_targets)
    return replace(pathways, joint=joint, question_branch=question, counted_prior=prior, optional_labels=labels)


@pytest.mark.parametrize(
    ("strength", "residual_scale", "expected_scale"), [(1, 0.0, 0.0), (1, 0.7, 0.7), (0.5, 0.5, 0.0)]
)
def test_calibrate_fits_residual_prior_scale_according_to_strength(
    strength, residual_scale, expected_scale, make_objective, make_pathways
):
    augi = make_objective("augi", joint_gate=0.5, debias_strength=strength).eval()
    augi.calibrate([create_skewed_validation_batch(make_pathways, 4000, residual_scale)])
    assert augi.residual_prior_scale.item() == pytest.approx(expected_scale, abs=0.12)
