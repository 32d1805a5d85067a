import math

import pytest
import torch
from torch.distributions import Bernoulli
from torch.nn.functional import binary_cross_entropy, cross_entropy, softplus
from torch.testing import assert_close

from hf_debias.objectives.baselines.rmlvqa import add_angle
from hf_debias.objectives.fusion import fuse_possible_worlds


def compute_reference_loss(logits, pathways):
    return cross_entropy(logits, pathways.labels.classes, reduction="none")


def test_sft_loss_uses_soft_targets_for_classifier(make_objective, make_pathways):
    pathways = make_pathways(question_count=1)
    pathways.labels.scores = torch.tensor([[1.0, 0.3, 0, 0, 0, 0]])
    log_probabilities = pathways.joint.logits.log_softmax(-1)
    assert_close(make_objective("sft")(pathways)["answer"], -(log_probabilities[:, 0] + 0.3 * log_probabilities[:, 1]))


def test_logit_adjust_loss_matches_reference(make_objective, make_pathways):
    pathways = make_pathways()
    weighted_odds = pathways.joint.logits.exp() * (pathways.prior + 0.02)
    assert_close(
        make_objective("logit_adjust")(pathways)["answer"], compute_reference_loss(weighted_odds.log(), pathways)
    )


def test_rubi_loss_matches_reference(make_objective, make_pathways):
    pathways = make_pathways()
    masked_logits = pathways.joint.logits * pathways.question.logits.sigmoid()
    assert_close(make_objective("rubi")(pathways)["answer"], compute_reference_loss(masked_logits, pathways))


def test_lpf_loss_matches_reference(make_objective, make_pathways):
    pathways = make_pathways()
    question_only_probability = (-compute_reference_loss(pathways.question.logits, pathways)).exp()
    expected = (1 - question_only_probability) ** 2 * compute_reference_loss(pathways.joint.logits, pathways)
    assert_close(make_objective("lpf", lpf_gamma=2)(pathways)["answer"], expected)


def test_lmh_loss_matches_product_of_experts(make_objective, make_pathways):
    lmh, pathways = make_objective("lmh"), make_pathways()
    bias_weight, smoothing = softplus(lmh.bias_gate(pathways.joint.hidden)), 1 / (1 + math.e)
    positive_bias, negative_bias = (
        (pathways.prior + smoothing) ** bias_weight,
        (1 - pathways.prior + smoothing) ** bias_weight,
    )
    probabilities = pathways.joint.logits.sigmoid()
    product = probabilities * positive_bias / (probabilities * positive_bias + (1 - probabilities) * negative_bias)
    losses = lmh(pathways)
    assert_close(losses["answer"], binary_cross_entropy(product, pathways.soft_targets, reduction="none").sum(1))
    assert_close(
        losses["bias_entropy"], 0.36 * Bernoulli(positive_bias / (positive_bias + negative_bias)).entropy().mean(1)
    )


def test_pwvqa_direct_effect_replaces_only_joint_branch(make_objective, make_pathways):
    pathways = make_pathways()
    k, q, v = pathways.joint.logits, pathways.question.logits, pathways.vision.logits
    expected = fuse_possible_worlds(k, q, v) - fuse_possible_worlds(torch.zeros(()), q, v)
    assert_close(make_objective("pwvqa", plausibility=0).scores(pathways), expected)


def test_rmlvqa_adds_larger_margin_for_rarer_answers(make_objective, make_pathways):
    theta = torch.linspace(0.1, 2.5, 20)
    assert_close(add_angle(theta.cos(), torch.tensor(0.6)), (theta + 0.6).cos())
    pathways = make_pathways(question_count=200)
    pathways.progress = 0.1
    margins = make_objective("rmlvqa").compute_margins(pathways)
    assert (margins - (1 - pathways.prior)).mean().item() == pytest.approx(0, abs=0.01)
    assert (margins - (1 - pathways.prior)).std().item() == pytest.approx(0.1, abs=0.01)
