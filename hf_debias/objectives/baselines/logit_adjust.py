"""Logit adjustment by the answer prior."""

from torch import Tensor

from hf_debias.objectives.base import Objective
from hf_debias.pathways import Needs, Pathways

PRIOR_FLOOR = 0.02


def compute_prior_offset(probabilities: Tensor) -> Tensor:
    """Compute the logit offset for a prior. `PRIOR_FLOOR` bounds the correction for a rare answer.

    Args:
        probabilities: [S, A] the prior.

    Returns:
        [S, A] `log(probabilities + PRIOR_FLOOR)`, detached.
    """
    return (probabilities.detach() + PRIOR_FLOOR).log()


class LogitAdjust(Objective):
    """Cross-entropy on `logits + log(prior)`, so that the logits need not encode the question type's prior."""

    paper = "Long-tail learning via logit adjustment"
    needs = Needs(prior=True)

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        adjusted_logits = pathways.joint.logits + self.strength * compute_prior_offset(pathways.prior)
        return {"answer": pathways.cross_entropy(adjusted_logits)}
