"""Checks the loss terms of each optimizer step, and averages them for logging."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hf_debias.errors import UserError, format_option


def check_loss_shapes(losses: Mapping[str, Tensor], question_count: int) -> None:
    """Raise `UserError` unless each loss term has one value per question. A mean would get the wrong weight.

    Args:
        losses: An objective's loss terms by name.
        question_count: The number of questions in the micro-batch.
    """
    for name, values in losses.items():
        if values.shape != (question_count,):
            raise UserError(f"The loss term '{name}' has shape {list(values.shape)}. Return one value per question.")


class StepMetrics:
    """Averages each loss term and each of the objective's metrics over the questions since the last log entry."""

    def __init__(self) -> None:
        self.step_sums: dict[str, Tensor] = {}
        self.sums: dict[str, float] = defaultdict(float)
        self.question_count = 0

    def add(self, losses: Mapping[str, Tensor], metrics: Mapping[str, Tensor], is_padding: bool) -> None:
        """Add a micro-batch to the current step.

        Args:
            losses: The loss terms, with one value per question.
            metrics: The objective's logged values, with one value per question.
            is_padding: Whether the micro-batch has weight 0. It still adds its keys, which all processes must share.
        """
        tensors = {f"loss_{name}": values for name, values in losses.items()}
        for name, values in metrics.items():
            tensors |= {f"{name}_mean": values, f"{name}_square": values**2}
        for name, values in tensors.items():
            self.step_sums[name] = self.step_sums.get(name, 0) + values.detach().sum() * (not is_padding)

    def end_step(
        self, loss: Tensor, question_count: int, step: int, sum_over_processes: Callable[[Tensor], Tensor]
    ) -> None:
        """Reduce the step's sums. If a loss is not finite, every process raises `UserError` before the weights change.

        Args:
            loss: This process's total loss, which includes what a subclass's `compute_loss` adds.
            question_count: The number of questions in the step, over all processes.
            step: The step's number, counted from 1.
            sum_over_processes: An all-reduce that returns the sum of a tensor over all processes.
        """
        *sums, total_loss = sum_over_processes(torch.stack([*self.step_sums.values(), loss])).tolist()
        for name, total in zip(self.step_sums, sums, strict=True):
            if name.startswith("loss_"):
                _check_finite(f"The loss term '{name.removeprefix('loss_')}'", total, step)
            self.sums[name] += total
        _check_finite("The result of compute_loss", total_loss, step)
        self.question_count += question_count
        self.step_sums = {}

    def flush(self) -> dict[str, float]:
        """Reset the sums.

        Returns:
            The mean of each loss term, and the mean and standard deviation of each metric, since the last call.
        """
        means = {name: total / self.question_count for name, total in self.sums.items()}
        for name in [name.removesuffix("_square") for name in means if name.endswith("_square")]:
            means[f"{name}_std"] = max(means.pop(f"{name}_square") - means[f"{name}_mean"] ** 2, 0) ** 0.5
        self.sums, self.question_count = defaultdict(float), 0
        return means


def _check_finite(description: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"{description} is {value} at step {step}, so training has stopped; earlier checkpoints remain valid. "
            f"Lower {format_option('learning_rate')}, and use bf16 instead of fp16."
        )
