"""Selects the checkpoint that becomes the final model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_debias.errors import UserError, format_option
from hf_debias.hub.model_card import METRIC_NAMES

BUILT_IN_METRICS = ("loss", *METRIC_NAMES)
METRICS_WITH_INTERVALS = ("accuracy", "balanced_accuracy")


@dataclass(frozen=True)
class SelectionMetric:
    """The parsed value of `metric_for_best_model`.

    Attributes:
        dataset_name: The key of the data set if `eval_dataset` is a dict, and otherwise "".
        name: The metric.
    """

    dataset_name: str
    name: str

    @property
    def key(self) -> str:
        """The key in the result of `evaluate`, without `eval_`."""
        return f"{self.dataset_name}_{self.name}" if self.dataset_name else self.name

    def resolve(self, metrics: Mapping[str, float]) -> SelectionMetric:
        """Find this metric in the result of a validation.

        Args:
            metrics: The result of `evaluate`.

        Returns:
            This metric, or accuracy if balanced accuracy is undefined because no question type has two answers.
        """
        if f"eval_{self.key}" in metrics:
            return self
        if self.name == "balanced_accuracy":
            return replace(self, name="accuracy")
        valid_keys = [key.removeprefix("eval_") for key in metrics if key.startswith("eval_")]
        raise _create_unknown_metric_error(self.key, valid_keys)


def resolve_selection_metric(key: str, eval_dataset: Any, has_custom_metrics: bool) -> SelectionMetric:
    """Parse `metric_for_best_model`.

    Args:
        key: A metric, optionally prefixed with a key of `eval_dataset`. Without one, the first data set applies.
        eval_dataset: The trainer's `eval_dataset`.
        has_custom_metrics: Whether validation may return other metrics than `BUILT_IN_METRICS`.

    Returns:
        The data set and the metric.
    """
    metric = SelectionMetric("", key)
    if isinstance(eval_dataset, Mapping):
        if not eval_dataset or not all(isinstance(name, str) and name for name in eval_dataset):
            raise UserError(f"`eval_dataset` has the keys {list(eval_dataset)}. Use one or more non-empty strings.")
        metric = SelectionMetric(next(iter(eval_dataset)), key)
        matching_names = [name for name in eval_dataset if key.startswith(f"{name}_")]
        if matching_names and key not in BUILT_IN_METRICS:
            name = max(matching_names, key=len)
            metric = SelectionMetric(name, key.removeprefix(f"{name}_"))
    if metric.name not in BUILT_IN_METRICS and not has_custom_metrics:
        raise _create_unknown_metric_error(key, BUILT_IN_METRICS)
    return metric


def _create_unknown_metric_error(key: str, valid_keys: Sequence[str]) -> UserError:
    option = format_option("metric_for_best_model", key)
    return UserError(f"{option} is not a validation metric; choose from {', '.join(valid_keys)}.")


def is_significantly_worse(latest: dict[str, Any], history: Sequence[dict[str, Any]], metric: str) -> bool:
    """Compare the latest validation with the best earlier one.

    The top score on a small validation split is mostly noise. So both scores need a 95% confidence interval, and
    each must lie outside the other's.

    Args:
        latest: The latest validation, with `metric` and its `intervals`.
        history: The run's validations, in the same form.
        metric: The score to compare.

    Returns:
        Whether the latest score is significantly lower.
    """
    best = max((entry for entry in history if entry.get(metric) is not None), key=lambda entry: entry[metric])
    latest_interval = latest["intervals"].get(metric)
    # A history from an older checkpoint has no intervals.
    best_interval = best["intervals"].get(metric) if "intervals" in best else [best[metric]]
    if not latest_interval or not best_interval:
        return False
    return max(latest[metric], *latest_interval) < best[metric] and latest[metric] < min(best_interval)
