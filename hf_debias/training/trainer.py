"""`DebiasTrainer`: construction, the optimizer step and the training run."""

import inspect
import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction, TrainerCallback, set_seed
from transformers.trainer_utils import TrainOutput

from hf_debias.errors import UserError, format_option
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.statistics import factorize_labels
from hf_debias.objectives.running_statistics import RunningStatistics
from hf_debias.training.checkpointing.interruption import SignalCheckpointCallback
from hf_debias.training.checkpointing.run_directory import RunDirectory
from hf_debias.training.checkpointing.selection import resolve_selection_metric
from hf_debias.training.config import DebiasConfig
from hf_debias.training.defaults import complete_config
from hf_debias.training.distributed.inference import DistributedPredictor
from hf_debias.training.distributed.launch import check_launch, run_main_process_first
from hf_debias.training.evaluation_trainer import EvaluationTrainer
from hf_debias.training.hub_trainer import check_push_target
from hf_debias.training.model_builder import ModelBuilder
from hf_debias.training.runtime_estimate import RuntimeEstimateCallback
from hf_debias.training.sampling.collator import DataCollator, TokenPrior, TrainingCollator, collate_unchanged
from hf_debias.training.sampling.curriculum import Curriculum, rank_within_groups
from hf_debias.training.sampling.dataset import TrainingData, get_image_indices
from hf_debias.training.sampling.loader import StepDataset, StepLoader
from hf_debias.training.sampling.schedule import GroupedBatchSampler, Schedule
from hf_debias.training.search_trainer import SearchTrainer
from hf_debias.training.step_metrics import StepMetrics, check_loss_shapes

logger = logging.getLogger(__name__)


class DebiasTrainer(SearchTrainer, EvaluationTrainer):
    """Fine-tunes a visual question answering model with the method that `args.method` names.

    Args:
        model: A Hub id, a directory, a classifier's name such as `updn`, or a loaded model.
        args: The run's config.
        train_dataset: A split from `load_vqa`, or any `Dataset` with `image`, `question` and `answers` or `answer`.
        eval_dataset: The validation data, or a dict of several data sets. Default: held-out training images.
        processing_class: The processor to use instead of the one that is stored with the model.
        callbacks: As in `Trainer`.
        optimizers: As in `Trainer`.
        optimizer_cls_and_kwargs: As in `Trainer`.
        peft_config: A `LoraConfig` to use instead of the config's `lora_*` settings.
        data_collator: Called as `data_collator(groups, collate)` to build the inputs of `compute_loss`. `groups` has
            a list of `VQAExample` for each image of a micro-batch, and `collate(groups)` builds the default inputs.
        compute_metrics: Maps an `EvalPrediction` of answers and lists of reference answers to additional metrics.
        model_init: Returns a value for `model`, which is then omitted. Each `train` call starts from a new result.
    """

    config_class: ClassVar[type[DebiasConfig]] = DebiasConfig
    loss_is_scaled_for_ga = False  # `compute_loss` returns a mean

    def __init__(
        self,
        model: Any = None,
        args: DebiasConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        peft_config: Any = None,
        *,
        data_collator: DataCollator | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
    ) -> None:
        args = args or self.config_class()
        if not isinstance(args, self.config_class):
            raise UserError(f"{type(self).__name__} takes a {self.config_class.__name__}, not a {type(args).__name__}.")
        if (model is None) == (model_init is None):
            raise UserError("Pass exactly one of `model` and `model_init`.")
        if model_init and optimizers != (None, None):
            raise UserError("`optimizers` cannot hold the weights from `model_init`. Use `optimizer_cls_and_kwargs`.")
        self.data_collator, self.compute_metrics = data_collator or collate_unchanged, compute_metrics
        _check_collator_signature(self.data_collator)
        self.model_init, self.user_args = model_init, args
        self._datasets, self._processor, self._peft_config = (
            (train_dataset, eval_dataset),
            processing_class,
            peft_config,
        )
        self._optimizers, self._optimizer_cls_and_kwargs = optimizers, optimizer_cls_and_kwargs
        check_push_target(args)
        self.initialize(self.create_model(args) if model_init else model, args, callbacks)

    def initialize(self, model: Any, args: DebiasConfig, callbacks: list[TrainerCallback] | None) -> None:
        train_dataset, eval_dataset = self._datasets
        has_custom_metrics = bool(self.compute_metrics) or type(self).evaluate is not EvaluationTrainer.evaluate
        self.selection_metric = resolve_selection_metric(args.metric_for_best_model, eval_dataset, has_custom_metrics)
        builder = ModelBuilder(model, args)
        start_time = time.perf_counter()
        with run_main_process_first(args, local=False):
            self.data = TrainingData.prepare(
                train_dataset,
                eval_dataset,
                args,
                builder.needs_images,
                builder.max_aspect_ratio,
                self.selection_metric.dataset_name,
            )
        self.train_examples = self.data.create_labeled_examples(self.data.train, builder.backbone_type)
        self.previous_seconds = time.perf_counter() - start_time

        set_seed(args.seed)
        self.vqa_model = builder.build(self.data, self.train_examples, self._processor, self._peft_config)
        backbone = self.vqa_model.backbone
        backbone.collator.check_lengths(self.train_examples)
        for table in self.data.validation_sets.values():
            backbone.collator.check_lengths(self.data.create_labeled_examples(table, builder.backbone_type))
        args, self.micro_batch_size = complete_config(
            args, self.vqa_model, len(self.train_examples), self.data.validation is not None
        )
        args.metric_for_best_model = self.selection_metric.key
        self.run_directory = RunDirectory(
            args, builder.backbone_type == "classifier", builder.list_input_directories(backbone)
        )
        args.save_total_limit = None  # `run_directory` rotates the checkpoints
        model_init, validation_sets = self.model_init, self.data.validation_sets
        super().__init__(
            self.vqa_model,
            args,
            data_collator=self.data_collator,
            train_dataset=self.data.train,
            eval_dataset=validation_sets if self.selection_metric.dataset_name else self.data.validation,
            processing_class=self.vqa_model.processor,
            compute_metrics=self.compute_metrics,
            callbacks=callbacks,
            optimizers=self._optimizers,
            optimizer_cls_and_kwargs=self._select_optimizer_class(args),
        )
        self.model_init = model_init
        check_launch(self.accelerator, self.vqa_model)
        self._create_run_state()

    def _select_optimizer_class(self, args: DebiasConfig) -> Any:
        if self._optimizer_cls_and_kwargs or self._optimizers[0] is not None or args.optim != "adamax":
            return self._optimizer_cls_and_kwargs
        betas = args.adam_beta1, args.adam_beta2
        return torch.optim.Adamax, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}

    def _create_run_state(self) -> None:
        args, model, collator = self.args, self.vqa_model, self.vqa_model.backbone.collator
        self.interruption = SignalCheckpointCallback(self)
        image_count = int(get_image_indices(self.data.train).max()) + 1
        self.run_callbacks = [RuntimeEstimateCallback(model.backbone.image_encoder, image_count), self.interruption]
        for callback in self.run_callbacks:
            self.add_callback(callback)
        token_prior = TokenPrior(self.data.prior, self.data.labeler.surface_forms, collator)
        self.collator = TrainingCollator(collator, token_prior, args.seed)
        self.predictor = DistributedPredictor(model, self.collator, self.accelerator, self.interruption, args)
        self.schedule = self._create_schedule()
        self.step_metrics = StepMetrics()
        self.running_statistics = [
            module for module in model.objective.modules() if isinstance(module, RunningStatistics)
        ]
        self._is_padding = False
        self._loader: StepLoader | None = None
        self.history, self.scores = [], {}
        self.run_metadata = {
            "training_questions": len(self.train_examples),
            "questions_per_step": self.schedule.sampler.questions_per_step,
            "steps": self.schedule.length,
            "unreachable_answer_fraction": self._record_unreachable_answers(),
        }

    def _record_unreachable_answers(self) -> float:
        model = self.vqa_model
        fraction = model.compute_unreachable_fraction([question.answer or "" for question in self.train_examples])
        if fraction:
            limit = f"the tokenizer and {format_option('max_new_tokens')}"
            if model.backbone.kind == "classifier":
                limit = format_option("max_answers")
            logger.warning(
                f"The model cannot output the answer to {format_percentage(100 * fraction)}% of the training "
                f"questions. Its answers are limited by {limit}."
            )
        model.unreachable_answer_fraction = fraction
        return fraction

    # Sampling.

    @property
    def _shares_images(self) -> bool:
        """False with a transform, which gives each question a separate image."""
        return self.vqa_model.backbone.shares_images and not self.data.transform

    def _create_schedule(self) -> Schedule:
        args = self.args
        indices = {"question": np.arange(len(self.train_examples)), "image": get_image_indices(self.data.train)}
        questions_per_step = args.train_batch_size * args.world_size
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = GroupedBatchSampler(indices["image" if self._shares_images else "question"], questions_per_step, seed)
        length = args.max_steps
        if length <= 0:
            length = math.ceil((args.num_train_epochs or 0) * sampler.steps_per_epoch)
        if not args.curriculum:
            return Schedule(sampler, length)
        unit = args.curriculum_unit or ("image" if self._shares_images and not args.as_printed else "question")
        return Curriculum(sampler, length, args, indices[unit], by_value=args.as_printed)

    def _plan_stages(self) -> None:
        assert isinstance(self.schedule, Curriculum)
        args = self.args
        difficulty = self.predictor.compute_difficulty(self.train_examples, args.curriculum_difficulty, self.data.prior)
        if args.curriculum_within_answers and args.curriculum_difficulty == "uncertainty" and not args.as_printed:
            groups = factorize_labels([(question.question_type, question.answer) for question in self.train_examples])[
                0
            ]
            difficulty = rank_within_groups(difficulty, groups)
        self.schedule.plan_stages(difficulty)

    def get_train_dataloader(self) -> StepLoader:
        args, model, planner = self.args, self.vqa_model, self.vqa_model.create_planner()
        planner.shares_images = self._shares_images
        dataset = StepDataset(
            steps=self.schedule.steps,
            step_count=self.schedule.length,
            examples=self.train_examples,
            transform=self.data.transform,
            backbone_type=model.backbone.kind,
            planner=planner,
            collator=self.collator,
            data_collator=self.data_collator,
            needs=model.objective.needs,
            micro_batch_size=self.micro_batch_size,
            rank=args.process_index,
            world_size=args.world_size,
        )
        steps_per_epoch = self.schedule.sampler.steps_per_epoch
        self._loader = StepLoader(
            dataset, args, steps_per_epoch, lambda: self.state.global_step, self._plan_stages, self.interruption
        )
        return self._loader

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return dataloader

    # The optimizer step.

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Run `Trainer.training_step` on each micro-batch, weighted to give the mean loss over the step's questions.

        Args:
            model: The wrapped model.
            inputs: This process's part of the step, from `StepDataset`.
            num_items_in_batch: Ignored.

        Returns:
            This process's loss. Its mean over all processes is the step's loss.
        """
        self.scores = {}
        step_loss = torch.zeros((), device=self.args.device)
        for position, micro_batch in enumerate(inputs["micro_batches"], start=1):
            self.accelerator.sync_gradients = is_last = position == len(inputs["micro_batches"])
            self._is_padding = not micro_batch["question_count"]
            # `Trainer` divides the loss by this value. Gradients are averaged over processes, hence `world_size`.
            self.current_gradient_accumulation_steps = (
                math.inf
                if self._is_padding
                else inputs["question_count"] / (micro_batch["question_count"] * self.args.world_size)
            )
            with nullcontext() if is_last else self.accelerator.no_sync(model):
                step_loss += super().training_step(model, micro_batch["inputs"]).float()
        self._is_padding = False
        self.step_metrics.end_step(
            step_loss, inputs["question_count"], self.state.global_step + 1, self._sum_over_processes
        )
        for statistics in self.running_statistics:
            statistics.commit(self._sum_over_processes)
        return step_loss

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Compute the loss of one micro-batch, in training and for `eval_loss`.

        Args:
            model: The model, wrapped during distributed training.
            inputs: The result of `data_collator`.
            return_outputs: Whether to also return the result of `model(inputs)`.
            num_items_in_batch: Always `None`, because the trainer weights each micro-batch by its question count.

        Returns:
            The mean loss over the micro-batch's questions. With `return_outputs`, also the loss terms and the logged
            values: two dicts of tensors with one entry for each question.
        """
        outputs = losses, metrics = model(inputs)
        question_count = len(inputs["seeds"])
        check_loss_shapes(losses, question_count)
        if model.training:
            self.step_metrics.add(losses, metrics, self._is_padding)
        total = torch.stack([values.sum() for values in losses.values()]).sum()
        # In float64 the division cancels against the micro-batch's weight, so no gradient depends on its rounding.
        loss = (total if total.is_mps else total.double()) / question_count
        return (loss, outputs) if return_outputs else loss

    def compute_loss_context_manager(self) -> Any:
        if self._is_padding:  # `Trainer.training_step` has just set training mode, which updates running statistics
            self.vqa_model.objective.eval()
        return super().compute_loss_context_manager()

    def move_to_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # Under DeepSpeed, `Trainer` would also cast pixel values, soft labels and priors to the training precision.
        return {
            name: value if name == "seeds" else send_to_device(value, self.args.device)
            for name, value in inputs.items()
        }

    def _sum_over_processes(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values, "sum")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.step_metrics.flush()
            if self.curriculum_stage is not None:
                logs["curriculum_stage"] = self.curriculum_stage
        super().log(logs, start_time)

    # The run.

    def train(
        self,
        resume_from_checkpoint: bool | str | Path | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train, and save the model, its card and `train_results.json` in `output_dir`.

        Args:
            resume_from_checkpoint: A checkpoint; or `True` for the last complete one, if there is any.
            trial: The Optuna trial, during `hyperparameter_search`.
            ignore_keys_for_eval: Ignored: evaluation collects no model outputs except the answers.

        Returns:
            The step count, the mean training loss and the content of `train_results.json`.
        """
        if self.model_init:
            self.reinitialize(trial)
        self.schedule, self.history = self._create_schedule(), []
        with self.open_run(resume_from_checkpoint or self.args.resume_from_checkpoint) as checkpoint:
            self.vqa_model.trained_questions = self.list_trained_questions()
            output = self._train_and_validate(checkpoint, trial)
            self.save_results(output.metrics)
        return output

    def _train_and_validate(self, checkpoint: Path | None, trial: Any) -> TrainOutput:
        with self.interruption.handle_signals(checkpoint):
            try:
                output = super().train(str(checkpoint) if checkpoint else None, trial)
            finally:
                if self._loader is not None:
                    self._loader.close()
            validation_metrics = self.validate_final_model()
        if trial is not None and validation_metrics:  # the saved model may be an earlier checkpoint, or calibrated
            self.objective = self.compute_objective(dict(validation_metrics))

        question_count = sum(map(len, self.schedule.steps[: self.state.global_step]))
        runtime = self.get_runtime()
        output.metrics.pop("total_flos", None)
        output.metrics.update(
            train_runtime=runtime,
            train_questions=question_count,
            train_samples_per_second=question_count / runtime,
            train_steps_per_second=self.state.global_step / runtime,
            seed=self.args.seed,
            **validation_metrics,
        )
        return output


def _check_collator_signature(data_collator: DataCollator) -> None:
    try:
        inspect.signature(data_collator).bind([], None)
    except TypeError as error:
        raise UserError(
            "`data_collator` must be callable as `data_collator(groups, collate)`, and return `collate(groups)` with "
            f"its changes. {data_collator!r:.80} is not: {error}."
        ) from error
