"""The uncertainty measures of section 3.3 of the AUGI paper, with one value per slot."""

import math

import torch
from torch import Tensor, nn

from hf_debias.objectives.heads import LogitCorrection
from hf_debias.pathways import Pathways

BOOTSTRAP_NOISE_STREAM = 1


def compute_entropy(logits: Tensor) -> Tensor:
    """Compute the entropy (Eq. 1), divided by its maximum as in Appendix A.

    Args:
        logits: [S, A] the answer logits.

    Returns:
        [S] the normalized entropy, from 0 to 1.
    """
    log_probabilities = logits.log_softmax(-1)
    return -(log_probabilities.exp() * log_probabilities).sum(-1) / math.log(logits.shape[-1])


def compute_margin_uncertainty(logits: Tensor) -> Tensor:
    """Compute the margin uncertainty (Eq. 2).

    Args:
        logits: [S, A] the answer logits.

    Returns:
        [S] one minus the difference between the two highest probabilities.
    """
    top_probability, second_probability = logits.softmax(-1).topk(2).values.unbind(-1)
    return 1 - (top_probability - second_probability)


def compute_ensemble_variance(member_logits: Tensor) -> Tensor:
    """Compute the variance of the ensemble members' probabilities.

    Args:
        member_logits: [M, S, A] the logits of the M members.

    Returns:
        [S] the variance, averaged over the classes.
    """
    return member_logits.softmax(-1).var(0, correction=0).mean(-1)


class Ensemble(nn.Module):
    """An ensemble of `LogitCorrection` heads on one branch. They pass no gradient to the backbone.

    Args:
        member_count: M, the number of heads.
        hidden_size: The branch's hidden size.
        class_count: The number of answer classes.
    """

    def __init__(self, member_count: int, hidden_size: int, class_count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(LogitCorrection(hidden_size, class_count) for _ in range(member_count))

    def forward(self, hidden_states: Tensor, logits: Tensor) -> Tensor:
        """Run every member.

        Args:
            hidden_states: [S, hidden_size] the branch's hidden states.
            logits: [S, A] the branch's logits.

        Returns:
            [M, S, A] the members' logits.
        """
        return torch.stack([member(hidden_states, logits) for member in self.members])

    def compute_loss(self, member_logits: Tensor, pathways: Pathways) -> Tensor:
        """Compute the members' cross-entropy with a random weight per member and question (the Bayesian bootstrap).

        With equal weights, the members would converge to the same function.

        Args:
            member_logits: [M, S, A] the result of `forward`.
            pathways: The batch, with labels.

        Returns:
            [Q] the weighted loss, averaged over the members.
        """
        # The mean square of two standard normal samples has the unit exponential distribution.
        weights = pathways.noise(len(self.members), 2, stream=BOOTSTRAP_NOISE_STREAM).square().mean(-1)
        first_slot_indices = torch.searchsorted(pathways.owner, torch.arange(pathways.count, device=weights.device))
        losses = torch.stack([pathways.cross_entropy(logits) for logits in member_logits], -1)
        return (weights[first_slot_indices] * losses).mean(-1)
