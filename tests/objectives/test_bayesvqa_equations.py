"""The BayesVQA paper's equations, compared with a reference implementation in `torch.distributions`."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from hf_debias.objectives.bayesvqa.perturbation import AnswerGate, compute_energy

LAMBDA_1, LAMBDA_2, SAMPLE_COUNT = 0.7, 0.3, 3


def compute_reference_losses(objective, pathways, epv=True, eps=True, elr=True):
    """Compute the paper's loss terms for one batch, using only the library's layers and `Pathways.noise`."""
    h, label_ids, compute_logits = pathways.joint.hidden, pathways.labels.classes, pathways.head

    def compute_reference_energy(logits):  # Eq. 16
        return -logits.exp().sum(-1).log()

    h_a = objective.answer_gate.answer_embedding(label_ids)
    gate = torch.sigmoid(
        torch.cat([h, h_a], 1) @ objective.answer_gate.gate.weight.T + objective.answer_gate.gate.bias
    )  # Eq. 7
    mu, sigma = objective.posterior(gate * h + (1 - gate) * h_a)  # Eq. 8
    mean_energy = compute_reference_energy(compute_logits(h + mu)).mean()
    delta_e = (compute_reference_energy(compute_logits(h + mu)) - mean_energy).detach()  # Eq. 17
    variance = torch.exp(-LAMBDA_1 * delta_e * epv)  # Eq. 18
    prior = Normal(0, variance.sqrt()[:, None])  # Eq. 19
    eta = 1 - LAMBDA_1 * delta_e * eps  # Eq. 21
    deltas = [
        mu + eta[:, None] * sigma * noise for noise in pathways.noise(SAMPLE_COUNT, h.shape[1]).unbind(1)
    ]  # Eq. 15, 22
    corrected_logits = [compute_logits(h + delta) for delta in deltas]  # Eq. 6
    log_normalizer = h.shape[1] * math.log(2 * math.pi) / 2
    log_likelihood = (
        sum(Normal(objective.decoder(delta), 1).log_prob(h).sum(1) + log_normalizer for delta in deltas) / SAMPLE_COUNT
    )  # Eq. 14, 23
    weight = 1 + torch.sigmoid(LAMBDA_1 * delta_e) * elr  # Eq. 24
    unimodal_energies = [
        compute_reference_energy(branch.logits) - mean_energy for branch in (pathways.question, pathways.vision)
    ]
    return {
        "corrected": sum(cross_entropy(logits, label_ids, reduction="none") for logits in corrected_logits)
        / SAMPLE_COUNT,
        "reconstruction": -weight * log_likelihood,  # Eq. 25
        "kl": kl_divergence(Normal(mu, sigma), prior).sum(1),  # Eq. 20
        "energy_coherence": LAMBDA_2
        * (
            sum(map(compute_reference_energy, corrected_logits)) / SAMPLE_COUNT
            - compute_reference_energy(compute_logits(h))
        ).clamp(min=0),  # Eq. 27
        "cross_modal": (unimodal_energies[0] ** 2 + unimodal_energies[1] ** 2) / 2,  # Eq. 28
    }


@pytest.fixture
def make_paper_case(make_objective, make_pathways):
    def create_case(**overrides):
        scales = {"energy_scale": LAMBDA_1, "ecl_weight": LAMBDA_2, "posterior_samples": SAMPLE_COUNT}
        objective, pathways = (
            make_objective("bayesvqa", as_printed=True, **scales, **overrides),
            make_pathways(question_count=12),
        )
        torch.nn.init.normal_(objective.posterior.up_projection.weight, std=0.1)
        objective(pathways)
        objective.energy_statistics.commit(lambda sums: sums)  # the running mean now equals the batch mean
        return objective, pathways

    return create_case


@pytest.mark.parametrize(
    "term",
    [
        pytest.param("corrected", id="eq-6-8-15-17-21-22"),
        pytest.param("kl", id="eq-17-20"),
        pytest.param("reconstruction", id="eq-14-23-25"),
        pytest.param("energy_coherence", id="eq-27"),
        pytest.param("cross_modal", id="eq-28"),
    ],
)
@pytest.mark.parametrize("disabled_setting", [None, "epv", "eps", "elr"])
def test_bayesvqa_loss_term_matches_equations_when_as_printed(term, disabled_setting, make_paper_case):
    overrides = {disabled_setting: False} if disabled_setting else {}
    objective, pathways = make_paper_case(**overrides)
    expected = compute_reference_losses(objective, pathways, **overrides)[term]
    assert expected.abs().max() > 1e-3
    assert_close(objective(pathways)[term], expected, rtol=1e-4, atol=1e-5)


def test_bayesvqa_total_loss_matches_eq_26_and_29(make_paper_case):
    objective, pathways = make_paper_case()
    losses, label_ids = compute_reference_losses(objective, pathways), pathways.labels.classes
    elbo = -losses["reconstruction"] - losses["kl"]
    total_loss = (losses["corrected"] - elbo + losses["energy_coherence"] + losses["cross_modal"]).mean()
    branch_losses = cross_entropy(pathways.question.logits, label_ids) + cross_entropy(
        pathways.vision.logits, label_ids
    )
    assert_close(sum(objective(pathways).values()).mean(), total_loss + branch_losses)


def test_compute_energy_matches_eq_16():
    assert_close(compute_energy(torch.zeros(1, 4)), torch.tensor([-math.log(4)]))
    assert_close(compute_energy(torch.tensor([[1.0, 3.0]]), temperature=1e-2), torch.tensor([-3.0]))


def test_bayesvqa_eq_17_passes_no_gradient_to_head(make_paper_case):
    objective, pathways = make_paper_case()
    layer = torch.nn.Linear(8, 6)
    pathways.head = layer
    assert torch.autograd.grad(objective(pathways)["kl"].sum(), layer.weight, allow_unused=True) == (None,)


def test_answer_gate_returns_one_input_of_eq_8_when_saturated():
    gate, hidden_states, label_ids = AnswerGate(8, 6), torch.randn(2, 8), torch.tensor([1, 4])
    for bias, expected in [(50, hidden_states), (-50, gate.answer_embedding(label_ids))]:
        gate.gate.bias.data.fill_(bias)
        assert_close(gate(hidden_states, label_ids), expected)


@pytest.mark.parametrize(
    ("setting", "term"), [("ecl", "energy_coherence"), ("cross_modal", "cross_modal"), ("contrastive", "contrastive")]
)
def test_bayesvqa_includes_loss_term_only_when_enabled(setting, term, make_objective, make_pathways):
    assert term in make_objective("bayesvqa", **{setting: True})(make_pathways())
    assert term not in make_objective("bayesvqa", **{setting: False})(make_pathways())


def test_bayesvqa_sampling_scale_stays_positive_by_default(make_objective):
    objective = make_objective("bayesvqa")
    objective.energy_statistics.observe(torch.randn(10))
    objective.energy_statistics.commit(lambda sums: sums)
    assert objective.compute_scaled_energy(torch.tensor([-1e4, 1e4])).tolist() == pytest.approx([-0.9, 0.9])


def test_bayesvqa_scores_use_only_joint_logits(make_objective, make_pathways):
    objective, pathways = make_objective("bayesvqa"), make_pathways()
    assert objective.scores(pathways) is pathways.joint.logits
    assert not any(vars(objective.inference_needs).values())


def test_unimodal_contrast_gradient_reaches_only_incorrect_modality(make_objective, make_pathways):
    contrast, pathways = make_objective("bayesvqa", contrastive=True).contrast, make_pathways(question_count=3)
    loss = contrast(pathways, torch.tensor([True, False, False]), torch.tensor([False, True, False]))[0]
    question, vision = (
        contrast.question_projection(pathways.question.hidden),
        contrast.vision_projection(pathways.vision.hidden),
    )
    similarity = (torch.cosine_similarity(question, vision) / 0.07).exp()
    assert_close(loss, -(similarity[:2].sum() / similarity.sum()).log())
    gradients = torch.autograd.grad(loss, [pathways.question.hidden, pathways.vision.hidden])
    assert [gradient.any(1).tolist() for gradient in gradients] == [[False, True, True], [True, False, True]]
