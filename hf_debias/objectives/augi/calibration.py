"""Fits AUGI's inference parameters on held-out questions, because the model has memorized its training answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_debias.objectives.baselines.logit_adjust import compute_prior_offset
from hf_debias.pathways import Pathways

STEP_COUNT = 100
LEARNING_RATE = 0.05
MASKED_LOGIT = -1e4  # finite, so that the gradient is finite


def fit_score_parameters(
    compute_scores: Callable[[Pathways], Tensor],
    parameters: Sequence[nn.Parameter],
    validation_batches: Sequence[Pathways],
    priors: Sequence[Tensor],
    strength: float,
) -> None:
    """Minimize the cross-entropy of the scores, weighting each question by its label's prior to the power `-strength`.

    A unit Gaussian prior around each parameter's initial value limits the effect of a small validation split.

    Args:
        compute_scores: Maps a batch to [S, A] scores, in which implausible answers are `-inf`.
        parameters: The parameters of `compute_scores` to update in place.
        validation_batches: The held-out batches, with labels.
        priors: [S, A] the answer prior of each batch.
        strength: The `debias_strength` setting.
    """
    weights = [
        (-strength * pathways.gather_label_values(compute_prior_offset(prior))).exp()
        for pathways, prior in zip(validation_batches, priors, strict=True)
    ]
    # The scaled weights sum to the effective sample size, which is small if a few weights dominate.
    weight_scale = torch.cat(weights).sum() / torch.cat(weights).square().sum()
    # The scores are not calibrated log-likelihoods, so the cross-entropy needs a learned temperature.
    log_inverse_temperature = weight_scale.new_zeros((), requires_grad=True)
    fitted_parameters = [log_inverse_temperature, *parameters]
    initial_values = [parameter.detach().clone() for parameter in fitted_parameters]
    optimizer = torch.optim.Adam(fitted_parameters, lr=LEARNING_RATE)
    for _ in range(STEP_COUNT):
        for parameter, initial_value in zip(fitted_parameters, initial_values, strict=True):
            parameter.grad = parameter.detach() - initial_value
        for pathways, weight in zip(validation_batches, weights, strict=True):
            scores = compute_scores(pathways)
            is_plausible = scores.isfinite()
            logits = (log_inverse_temperature.exp() * scores.where(is_plausible, 0)).where(is_plausible, MASKED_LOGIT)
            masked_labels = replace(pathways.labels, scores=pathways.soft_targets * is_plausible)
            loss = replace(pathways, optional_labels=masked_labels).cross_entropy(logits)
            (weight_scale * weight * loss).sum().backward(inputs=fitted_parameters)
        optimizer.step()
    optimizer.zero_grad()
