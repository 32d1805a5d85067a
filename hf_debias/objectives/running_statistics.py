"""Running statistics that do not depend on how a step is split into processes and micro-batches."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_debias.serialization.state_keys import ModuleWithStateKeys

MOMENTUM = 0.1


class RunningStatistics(ModuleWithStateKeys):
    """A moving mean and variance, updated once per optimizer step from all processes and micro-batches.

    Batch statistics would be undefined at batch size 1, and would make a prediction depend on the rest of its batch.

    Attributes:
        mean: The moving mean.
        variance: The moving variance.
        update_count: The number of calls to `commit`.
        pending_values: The values that this process has observed since the last `commit`.
    """

    state_keys = {"update_count": "updates"}
    mean: Tensor
    variance: Tensor
    update_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        for key in ("mean", "variance", self.state_keys["update_count"]):
            self.register_buffer(key, torch.zeros(()))
        # Not a buffer: DistributedDataParallel may overwrite buffers with those of rank 0.
        self.pending_values: list[Tensor] = []

    def observe(self, values: Tensor) -> None:
        """Record values for the next `commit`. In evaluation mode they are ignored.

        Args:
            values: A one-dimensional tensor.
        """
        if self.training:
            self.pending_values.append(values.detach())

    def center(self, values: Tensor) -> Tensor:
        """Subtract the moving mean.

        Args:
            values: A tensor of any shape.

        Returns:
            `values - mean`, or zeros before the first `commit`.
        """
        return (values - self.mean) * (self.update_count > 0)

    def standardize(self, values: Tensor) -> Tensor:
        """Subtract the moving mean and divide by the moving standard deviation.

        Args:
            values: A tensor of any shape.

        Returns:
            The z-scores, or zeros before the first `commit`.
        """
        # The epsilon is relative to the mean, because an ensemble's variance can be as small as 1e-9.
        return self.center(values) / (self.variance + 1e-6 * self.mean**2 + 1e-30).sqrt()

    def commit(self, sum_over_processes: Callable[[Tensor], Tensor]) -> None:
        """Update the statistics from the pending values of all processes, and clear those values.

        Args:
            sum_over_processes: An all-reduce that returns the sum of a tensor over all processes.
        """
        values = torch.cat([self.mean.new_zeros(0), *self.pending_values])
        self.pending_values.clear()
        value_count, value_sum = sum_over_processes(torch.stack([values.new_tensor(len(values)), values.sum()]))
        step_mean = value_sum / value_count
        step_variance = sum_over_processes((values - step_mean).square().sum()) / value_count
        self.update_count += 1
        weight = (1 / self.update_count).clamp(min=MOMENTUM)
        mean_delta = step_mean - self.mean
        self.variance.copy_((1 - weight) * (self.variance + weight * mean_delta**2) + weight * step_variance)
        self.mean += weight * mean_delta
