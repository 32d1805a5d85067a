"""`Trainer`'s `evaluate` and `predict`, for generated answers."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput, denumpify_detensorize, speed_metrics

from hf_debias.data import get_column
from hf_debias.data.examples import Answer
from hf_debias.data.schema import has_answers, select_rows
from hf_debias.data.validation import check_model_inputs
from hf_debias.errors import UserError
from hf_debias.processing.micro_batching import MicroBatch
from hf_debias.training.checkpointing.checkpoint_trainer import CheckpointTrainer
from hf_debias.training.checkpointing.selection import BUILT_IN_METRICS
from hf_debias.training.distributed.inference import DistributedPredictor, compute_scores
from hf_debias.training.sampling.collator import TrainingCollator
from hf_debias.training.sampling.dataset import read_table, sample_by_image

HISTORY_SCORES = ("accuracy", "balanced_accuracy", "per_question_type", "gate_per_question_type", "intervals")


class EvaluationTrainer(CheckpointTrainer):
    """Scores the model's answers and computes its loss, on the validation data or on any other."""

    collator: TrainingCollator
    predictor: DistributedPredictor
    _validation_metrics: dict[str, float]  # current only while `scores` has the key "validation"

    @property
    def curriculum_stage(self) -> int | None:
        """The stage of the last completed step; `None` without a curriculum."""
        return self.schedule.get_stage(self.state.global_step - 1)

    def list_trained_questions(self) -> list[str]:
        """Return the keys of this run's training questions, and of those that the model was trained on before."""
        return list(dict.fromkeys([*(self.vqa_model.trained_questions or ()), *self.data.question_keys]))

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score the model's answers, log the metrics, and record the scores for the model card.

        Args:
            eval_dataset: A data set, a dict of them, or a key of the trainer's dict. Default: the validation data.
            ignore_keys: Ignored: no model outputs are collected except the answers.
            metric_key_prefix: The prefix of each metric's key. The key of a data set in a dict follows it.

        Returns:
            The loss, the accuracies, the question count `n`, the results of `compute_metrics` and the runtime.
        """
        start_time = time.time()
        if eval_dataset is None:
            metrics = self._validate(metric_key_prefix)
            if self.is_in_train:
                scores = self.scores["validation"]
                self.history.append(
                    {"step": self.state.global_step, "epoch": self.state.epoch}
                    | {"curriculum_stage": self.curriculum_stage}
                    | {name: scores[name] for name in HISTORY_SCORES}
                )
        else:
            if isinstance(eval_dataset, str) and eval_dataset in self.data.validation_sets:
                eval_dataset = self.data.validation_sets[eval_dataset]
            metrics = {}
            for name, dataset in (eval_dataset if isinstance(eval_dataset, Mapping) else {"": eval_dataset}).items():
                table, prefix = read_table(dataset, "eval_dataset"), _join_key(metric_key_prefix, name)
                self.scores[prefix], table_metrics = self._score(
                    table, self._answer(table), prefix, self.list_trained_questions()
                )
                metrics |= table_metrics
        metrics = metrics | speed_metrics(metric_key_prefix, start_time)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Answer the questions of a data set.

        Args:
            test_dataset: Rows with `image` and `question`, and optionally answers.
            ignore_keys: Ignored: no model outputs are collected except the answers.
            metric_key_prefix: The prefix of each metric's key.

        Returns:
            `predictions`, an array of `Answer` in row order; `label_ids`, an array of each row's list of reference
            answers; and the metrics of `evaluate`. Without answers, `label_ids` is `None` and only the runtime is set.
        """
        start_time, model = time.time(), self.vqa_model
        table = read_table(test_dataset, "test_dataset")
        check_model_inputs(table, need_images=model.needs_images, max_aspect_ratio=model.max_aspect_ratio)
        answers, references, metrics = self._answer(table), None, {}
        if has_answers(table):
            references = _to_object_array(get_column(table, "answers"))
            # Unlike the model card's scores, these cover every row, so that `predict` also works on training data.
            metrics = self._score(table, answers, metric_key_prefix)[1]
        metrics |= speed_metrics(metric_key_prefix, start_time, len(table))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput(_to_object_array(answers), references, metrics)

    def validate_final_model(self) -> dict[str, float]:
        """Calibrate the objective if it requires that, and validate the weights unless their scores are current.

        Returns:
            The validation metrics, which are empty for a run that does not validate.
        """
        self._set_optimizer_eval_mode()
        if self.data.validation is None:
            return {}
        if self.vqa_model.objective.requires_calibration:
            examples = self.data.create_labeled_examples(self.data.validation, self.vqa_model.backbone.kind)
            self.predictor.calibrate(examples)
            self.scores = {}
        if "validation" in self.scores:
            return self._validation_metrics
        return {} if self.args.eval_strategy == "no" else self._validate("eval")

    def _validate(self, prefix: str) -> dict[str, float]:
        if self.data.validation is None:
            raise UserError("This run has no validation split. Pass `eval_dataset` to evaluate().")
        scores = {}
        metrics: dict[str, float] = {}
        for name, table in self.data.validation_sets.items():
            scores[name], table_metrics = self._score(table, self._answer(table), _join_key(prefix, name))
            metrics |= table_metrics
        self.scores["validation"] = scores[self.selection_metric.dataset_name]
        self._validation_metrics = {f"eval{key.removeprefix(prefix)}": value for key, value in metrics.items()}
        return metrics

    def _set_optimizer_eval_mode(self) -> None:
        """A schedule-free optimizer swaps in its averaged weights. `Trainer.training_step` swaps them back."""
        if callable(set_eval_mode := getattr(self.optimizer, "eval", None)):
            set_eval_mode()

    def _answer(self, table: Dataset) -> list[Answer]:
        self._set_optimizer_eval_mode()
        return self.predictor.answer(table)

    def _score(
        self, table: Dataset, answers: list[Answer], prefix: str, trained_questions: Sequence[str] = ()
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """Return the result of `compute_scores`, and the metrics with `prefix` on their keys."""
        scores = compute_scores(table, answers, self.data.prior, trained_questions)
        values = scores | {"loss": self._compute_mean_loss(table)}
        metrics = {name: values[name] for name in (*BUILT_IN_METRICS, "n") if values.get(name) is not None}
        if self.compute_metrics:
            references = _to_object_array(get_column(table, "answers"))
            inputs = table if "inputs" in self.args.include_for_metrics else None
            custom_metrics = self.compute_metrics(EvalPrediction(_to_object_array(answers), references, inputs))
            metrics |= {
                name.removeprefix(f"{prefix}_"): value for name, value in denumpify_detensorize(custom_metrics).items()
            }
        return scores, {f"{prefix}_{name}": value for name, value in metrics.items()}

    def _compute_mean_loss(self, table: Dataset) -> float:
        """Average `compute_loss` over at most `max_eval_questions` labeled rows, with constant noise and progress."""
        model = self.vqa_model

        def compute_micro_batch_loss(groups: MicroBatch) -> float:
            inputs = self.move_to_device(self.data_collator(groups, self.collator.bind(model.objective.needs)))
            with self.compute_loss_context_manager():
                return self.compute_loss(model, inputs).item()

        labeled_rows = select_rows(table, [index for index, cell in enumerate(get_column(table, "answers")) if cell])
        sample = sample_by_image(labeled_rows, self.args.max_eval_questions)
        examples = self.data.create_labeled_examples(sample, model.backbone.kind)
        return self.predictor.average_over_questions(examples, compute_micro_batch_loss)


def _join_key(prefix: str, dataset_name: str) -> str:
    return f"{prefix}_{dataset_name}" if dataset_name else prefix


def _to_object_array(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))
