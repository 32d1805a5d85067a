"""Functions that fuse the joint, question-only and image-only logits. They work in log space to avoid overflow."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

Fusion = Callable[[Tensor, Tensor, Tensor], Tensor]
POSSIBLE_WORLDS_EXPONENT = 1.5


def fuse_log_sigmoid_sum(joint: Tensor, question: Tensor, vision: Tensor) -> Tensor:
    """Compute `log sigmoid(k + q + v)`.

    Args:
        joint: The joint logits `k`.
        question: The question-only logits `q`.
        vision: The image-only logits `v`.

    Returns:
        The fused logits.
    """
    return logsigmoid(joint + question + vision)


def fuse_harmonic(joint: Tensor, question: Tensor, vision: Tensor) -> Tensor:
    """Compute `log(z / (1 + z))`, where `z = sigmoid(k) * sigmoid(q) * sigmoid(v)`.

    Args:
        joint: The joint logits `k`.
        question: The question-only logits `q`.
        vision: The image-only logits `v`.

    Returns:
        The fused logits.
    """
    log_product = logsigmoid(joint) + logsigmoid(question) + logsigmoid(vision)
    return log_product - softplus(log_product)


def fuse_rubi(joint: Tensor, question: Tensor, vision: Tensor) -> Tensor:
    """Compute `k * sigmoid(q)`, which does not depend on `v`.

    Args:
        joint: The joint logits `k`.
        question: The question-only logits `q`.
        vision: The image-only logits `v`.

    Returns:
        The fused logits.
    """
    return joint * question.sigmoid()


def fuse_linear(joint: Tensor, question: Tensor, vision: Tensor) -> Tensor:
    """Compute `k + q + v`.

    Args:
        joint: The joint logits `k`.
        question: The question-only logits `q`.
        vision: The image-only logits `v`.

    Returns:
        The fused logits.
    """
    return joint + question + vision


def fuse_possible_worlds(joint: Tensor, question: Tensor, vision: Tensor) -> Tensor:
    """Compute `log((KQ + KV + QV) * (KQV)^1.5) / 2.5`, where K, Q and V are the sigmoids of `k`, `q` and `v`.

    Args:
        joint: The joint logits `k`.
        question: The question-only logits `q`.
        vision: The image-only logits `v`.

    Returns:
        The fused logits.
    """
    joint, question, vision = torch.broadcast_tensors(logsigmoid(joint), logsigmoid(question), logsigmoid(vision))
    log_pair_sum = torch.stack([joint + question, joint + vision, question + vision]).logsumexp(0)
    return (log_pair_sum + POSSIBLE_WORLDS_EXPONENT * (joint + question + vision)) / (POSSIBLE_WORLDS_EXPONENT + 1)


FUSIONS: dict[str, Fusion] = {
    "sum": fuse_log_sigmoid_sum,
    "harmonic": fuse_harmonic,
    "rubi": fuse_rubi,
    "linear": fuse_linear,
    "possible_worlds": fuse_possible_worlds,
}
