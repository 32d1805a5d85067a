"""The AUGI paper's equations, each against a reference that shares no code with the library."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from hf_debias.objectives.fusion import FUSIONS
from hf_debias.objectives.running_statistics import RunningStatistics
from hf_debias.objectives.uncertainty import compute_ensemble_variance, compute_entropy, compute_margin_uncertainty
from hf_debias.training.sampling.curriculum import (
    CurriculumSettings,
    compute_pacing_thresholds,
    rank_within_groups,
    select_stage_pools,
)


def get_branch_logits(pathways):
    return pathways.joint.logits, pathways.question.logits, pathways.vision.logits


def fuse_reference(k, q, v):
    return (k + q + v).sigmoid().log()


def commit_one_step(objective, pathways):
    objective(pathways)
    for module in objective.modules():
        if isinstance(module, RunningStatistics):
            module.commit(lambda values: values)
    return objective


def test_compute_entropy_matches_eq_1():
    logits = torch.randn(4, 7)
    assert_close(compute_entropy(logits), Categorical(logits=logits).entropy() / math.log(7))
    assert_close(compute_entropy(torch.zeros(1, 7)), torch.ones(1))


def test_compute_margin_uncertainty_matches_eq_2():
    assert_close(compute_margin_uncertainty(torch.tensor([[0.1, 0.6, 0.3]]).log()), torch.tensor([0.7]))


def test_compute_ensemble_variance_averages_over_classes():
    member_logits = torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log()
    assert_close(compute_ensemble_variance(member_logits), torch.tensor([0.04]))


def test_running_statistics_standardize_matches_eq_3_over_all_steps():
    values, statistics = torch.tensor([1.0, 2, 4, 8, 3, 3]), RunningStatistics()
    for step_values in values.split(3):
        for value in step_values.split(1):
            statistics.observe(value)
        statistics.commit(lambda sums: sums)
    assert_close(
        statistics.standardize(values), (values - values.mean()) / values.std(correction=0), rtol=1e-4, atol=1e-5
    )


def test_gates_match_eq_4_with_separate_parameters_per_pathway(make_objective, make_pathways):
    pathways = make_pathways()
    augi = commit_one_step(make_objective("augi", fusion="sum"), pathways)
    gate_parameters = {"joint": (2.0, 0.5), "vision": (0.5, -1.0)}
    for name, (gamma, delta) in gate_parameters.items():
        augi.gates.learned_gates[name].steepness.data.fill_(math.log(math.expm1(gamma)))
        augi.gates.learned_gates[name].center.data.fill_(delta)
    uncertainty = Categorical(logits=fuse_reference(*get_branch_logits(pathways))).entropy()
    z_score = (uncertainty - uncertainty.mean()) / uncertainty.std(correction=0)
    gates = augi.gates(pathways, augi.compute_uncertainty(pathways))
    for name, (gamma, delta) in gate_parameters.items():
        assert_close(gates[name], 1 / (1 + torch.exp(-gamma * (z_score - delta))), rtol=1e-2, atol=1e-3)


def test_fused_augi_scores_match_eq_5_to_7(make_objective, make_pathways):
    augi, pathways = (
        make_objective("augi", fusion="sum", joint_gate=0.3, vision_gate=0.8, plausibility=0),
        make_pathways(),
    )
    augi.constant.data.fill_(0.4)
    k, q, v = get_branch_logits(pathways)
    assert_close(
        augi.scores(pathways), fuse_reference(k, q, v) - fuse_reference(0.3 * k + 0.7 * 0.4, q, 0.8 * v + 0.2 * 0.4)
    )


@pytest.mark.parametrize("fusion", ["sum", "harmonic"])
def test_fused_augi_equals_cfvqa_with_both_gates_at_zero(fusion, make_objective, make_pathways):
    augi = make_objective("augi", joint_gate=0.0, vision_gate=0.0, fusion=fusion)
    cfvqa, pathways = make_objective("cfvqa", fusion=fusion), make_pathways()
    for objective in (augi, cfvqa):
        objective.constant.data.fill_(0.4)
    assert_close(augi.scores(pathways), cfvqa.scores(pathways))
    assert_close(augi(pathways), cfvqa(pathways))


def test_gate_regularizer_matches_eq_8(make_objective, make_pathways):
    augi = make_objective("augi", fusion="sum", gate_regulariser=0.2)
    augi.gates.learned_gates["vision"].center.data.fill_(math.log(3))  # before any step the gates are 1/2 and 1/4
    assert_close(augi(make_pathways())["gate_regulariser"], torch.full((5,), -0.2 * (1 / 4 + 3 / 16)))


@pytest.mark.parametrize("branch", ["joint", "question", "vision"])
def test_generator_augi_uncertainty_matches_eq_9_over_answer_tokens(branch, make_objective, make_pathways):
    pathways = make_pathways("generator", question_count=2)
    first_entropy, _stop, second_entropy, third_entropy, _stop = Categorical(
        logits=getattr(pathways, branch).logits
    ).entropy() / math.log(6)
    actual = make_objective("augi", "generator", uncertainty_branch=branch).compute_uncertainty(pathways)
    assert_close(actual, torch.stack([first_entropy, (second_entropy + third_entropy) / 2]))


def test_curriculum_stage_pools_match_eq_10_thresholds():
    difficulty, question_ids = np.array([0.9, 0.0, 0.2, 1.0, 0.3, 0.1]), np.arange(6)
    settings = CurriculumSettings(curriculum_stages=2, curriculum_start=0, curriculum_exponent=2)
    pools_by_value = select_stage_pools(difficulty, question_ids, settings, by_value=True)  # thresholds 0.25 and 1
    assert [pool.tolist() for pool in pools_by_value] == [[1, 2, 5], [0, 1, 2, 3, 4, 5]]
    settings.curriculum_stages, settings.curriculum_exponent = 3, 1
    pools_by_percentile = select_stage_pools(difficulty, question_ids, settings, by_value=False)
    assert [pool.tolist() for pool in pools_by_percentile] == [[1, 5], [1, 2, 4, 5], [0, 1, 2, 3, 4, 5]]
    pools_by_image = select_stage_pools(difficulty, np.array([0, 0, 1, 1, 2, 2]), settings, by_value=False)
    assert [pool.tolist() for pool in pools_by_image] == [[4, 5], [0, 1, 4, 5], [0, 1, 2, 3, 4, 5]]


def test_curriculum_first_stage_preserves_answer_distribution_when_ranked_within_answers():
    is_rare = (np.arange(200) % 10 == 0).astype(int)
    difficulty = is_rare + np.random.default_rng(0).random(200)  # every rare answer is harder than any majority answer
    ranks = rank_within_groups(difficulty, is_rare)
    first_pool = select_stage_pools(ranks, np.arange(200), CurriculumSettings(), by_value=False)[0]
    difficulty_order = np.argsort(difficulty)
    assert set(first_pool) == {*difficulty_order[:45], *difficulty_order[180:185]}


def test_curriculum_pacing_matches_eq_11():
    assert compute_pacing_thresholds(0.2, 1.0, stage_count=4, exponent=2) == pytest.approx([0.25, 0.4, 0.65, 1.0])


@pytest.mark.parametrize("kl", ["static", "adaptive"])
def test_fused_augi_total_loss_matches_eq_12_and_13(kl, make_objective, make_pathways):
    weights = {"kl_weight": 0.5, "question_weight": 2.0, "vision_weight": 3.0, "gate_regulariser": 0.1}
    augi, pathways = make_objective("augi", fusion="sum", kl=kl, gate_error_weight=0, **weights), make_pathways()
    augi.constant.data.fill_(0.4)
    (k, q, v), label_ids = get_branch_logits(pathways), pathways.labels.classes
    direct_effect = fuse_reference(0.4, q, 0.4) if kl == "static" else fuse_reference((k + 0.4) / 2, q, (v + 0.4) / 2)
    expected = (
        cross_entropy(fuse_reference(k, q, v), label_ids)
        + 0.5 * kl_divergence(Categorical(logits=fuse_reference(k, q, v)), Categorical(logits=direct_effect)).mean()
        + 2.0 * cross_entropy(augi.branch_classifiers["question"](q), label_ids)
        + 3.0 * cross_entropy(augi.branch_classifiers["vision"](v), label_ids)
        - 0.1 * (1 / 4 + 1 / 4)
    )
    assert_close(sum(augi(pathways).values()).mean(), expected)


def test_cfvqa_kl_gradient_reaches_only_constant(make_objective, make_pathways):
    cfvqa, pathways = make_objective("cfvqa"), make_pathways()
    constant_gradient, *branch_gradients = torch.autograd.grad(
        cfvqa(pathways)["kl"].sum(), [cfvqa.constant, *get_branch_logits(pathways)], allow_unused=True
    )
    assert constant_gradient != 0
    assert branch_gradients == [None] * 3


def test_fusions_match_reference_formulas():
    k, q, v = torch.randn(3, 4)
    joint, question, vision = k.sigmoid(), q.sigmoid(), v.sigmoid()
    product, pair_sum = joint * question * vision, joint * question + joint * vision + question * vision
    assert_close(FUSIONS["harmonic"](k, q, v), (product / (1 + product)).log())
    assert_close(FUSIONS["rubi"](k, q, v), k * question)
    assert_close(FUSIONS["possible_worlds"](k, q, v), (pair_sum.log() + (product**1.5).log()) / 2.5)


def test_cfvqa_scores_exclude_implausible_answers_by_default(make_objective, make_pathways):
    pathways = make_pathways(question_count=1)
    pathways.joint.logits = torch.tensor([[1.0, 0, 2, 0, 0, 0]])
    pathways.question.logits = torch.tensor([[3.0, 1, -20, -20, -20, -20]])  # only 0 and 1 are plausible answers
    pathways.vision.logits = torch.zeros(1, 6)
    assert make_objective("cfvqa", question_weight=0, as_printed=True).scores(pathways).argmax() == 2
    assert make_objective("cfvqa", question_weight=0).scores(pathways).argmax() in (0, 1)


@pytest.mark.parametrize(("progress", "ramp_weight"), [(0.1, 0.0), (0.3, 0.5), (0.9, 1.0)])
def test_generator_augi_adds_gated_offset_with_blind_prior(progress, ramp_weight, make_objective, make_pathways):
    settings = {"joint_gate": 0.8, "debias_strength": 0.5, "debias_from": 0.2, "debias_ramp": 0.2}
    augi, pathways = (
        make_objective("augi", "generator", offset_prior="blind", reweighting=0, **settings),
        make_pathways("generator", 1),
    )
    pathways.progress = progress
    offset = 0.5 * ramp_weight * 2 * 0.8 * (pathways.question.logits.softmax(-1) + 0.02).log()
    loss = augi(pathways)["answer"][0]
    assert_close(loss, cross_entropy(pathways.joint.logits + offset, pathways.labels.classes))
    assert torch.autograd.grad(loss, pathways.question.logits, allow_unused=True) == (None,)


def test_generator_augi_splits_correction_between_offset_and_weight_by_default(make_objective, make_pathways):
    augi, pathways = make_objective("augi", "generator", joint_gate=0.5), make_pathways("generator", 1)
    floored_prior, label_ids = pathways.prior + 0.02, pathways.labels.classes
    weights = floored_prior**-0.5 / (pathways.prior * floored_prior**-0.5).sum(-1, keepdim=True)
    slot_losses = cross_entropy(pathways.joint.logits + 0.5 * floored_prior.log(), label_ids, reduction="none")
    assert_close(augi(pathways)["answer"][0], (weights[[0, 1], label_ids] * slot_losses).mean())


def test_generator_augi_penalizes_blind_branch_when_as_printed(make_objective, make_pathways):
    augi, pathways = make_objective("augi", "generator", as_printed=True, joint_gate=0.8), make_pathways("generator", 1)
    losses, label_ids = augi(pathways), pathways.labels.classes
    assert_close(losses["answer"][0], cross_entropy(pathways.joint.logits, label_ids))
    assert_close(losses["blind_penalty"][0], 0.8 * pathways.question.logits.softmax(-1)[0, label_ids[0]])
