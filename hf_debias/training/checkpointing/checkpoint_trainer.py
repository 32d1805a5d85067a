"""`Trainer`'s checkpoints and saving, through the run's locked output directory."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_debias.data.examples import VQAExample
from hf_debias.errors import UserError, format_option
from hf_debias.outputs.atomic import explain_write_errors
from hf_debias.outputs.directories import OutputDirectory
from hf_debias.outputs.files import is_same_file
from hf_debias.pathways import Needs
from hf_debias.serialization import checkpoint_files as checkpoints
from hf_debias.serialization import model_files
from hf_debias.serialization.weights import get_divergence_advice
from hf_debias.training.checkpointing.interruption import SignalCheckpointCallback
from hf_debias.training.checkpointing.resume import check_same_run, get_resume_settings
from hf_debias.training.checkpointing.run_directory import RunDirectory
from hf_debias.training.checkpointing.selection import METRICS_WITH_INTERVALS, SelectionMetric, is_significantly_worse
from hf_debias.training.distributed.launch import is_sharded, run_main_process_first
from hf_debias.training.distributed.sharded_trainer import ShardedTrainer
from hf_debias.training.hub_trainer import HubTrainer
from hf_debias.training.sampling.collator import TrainingCollator
from hf_debias.training.sampling.curriculum import Curriculum
from hf_debias.training.sampling.dataset import TrainingData
from hf_debias.training.sampling.schedule import Schedule

logger = logging.getLogger(__name__)
FINAL_CHECK_QUESTION_COUNT = 32


def _get_resume_advice() -> str:
    option = format_option("resume_from_checkpoint", True)
    return f"Earlier checkpoints remain valid: free some disk space, and continue with {option}."


class CheckpointTrainer(HubTrainer, ShardedTrainer):
    """Resumes, saves checkpoints, selects the best one, and saves the final model."""

    data: TrainingData
    collator: TrainingCollator
    train_examples: list[VQAExample]
    schedule: Schedule
    history: list[dict[str, Any]]
    run_directory: RunDirectory
    interruption: SignalCheckpointCallback
    previous_seconds: float  # before the current call of `train`
    selection_metric: SelectionMetric
    control: Any

    @contextmanager
    def open_run(self, resume_from_checkpoint: bool | str | Path | None) -> Iterator[Path | None]:
        """Claim the output directory, and restore the progress of the checkpoint to resume from.

        Args:
            resume_from_checkpoint: A checkpoint, `True` for the last complete one, or `None`.

        Yields:
            That checkpoint, or `None` for a run that starts from the first step.
        """
        self.start_time = time.perf_counter()
        self.resume_settings = {checkpoints.DATA_KEY: self.data.compute_fingerprint()}
        self.resume_settings |= get_resume_settings(
            self.vqa_model, self.args, self.train_examples, self.schedule.length
        )
        with ExitStack() as claim:
            with run_main_process_first(self.args, local=False):
                if self.args.should_save:
                    claim.enter_context(self.run_directory.claim_for_run(resume_from_checkpoint))
                checkpoint = checkpoints.find_resume_checkpoint(resume_from_checkpoint, self.run_directory.path)
            if checkpoint:
                saved_settings = check_same_run(
                    checkpoint, self.resume_settings, self.vqa_model, self.args, self.train_examples
                )
                self.previous_seconds += saved_settings["train_runtime"]
                self.history, difficulty = checkpoints.read_progress(checkpoint)
                if isinstance(self.schedule, Curriculum) and difficulty is not None:
                    self.schedule.plan_stages(difficulty)
                logger.info(f"Resuming from {checkpoint}.")
            yield checkpoint

    def get_runtime(self) -> float:
        """Return the seconds spent on this run, including those before it was resumed."""
        return self.previous_seconds + time.perf_counter() - self.start_time

    def check_outputs_finite(self, question_count: int) -> None:
        """Raise `UserError` if the last step left weights that are finite, but so large that the outputs overflow.

        Args:
            question_count: How many training questions to run, evenly spaced over the data.
        """
        if "validation" in self.scores:  # validation has just checked these weights
            return
        model, stride = self.vqa_model.eval(), math.ceil(len(self.train_examples) / question_count)
        for groups in model.plan_micro_batches(self.train_examples[::stride]):
            with torch.no_grad():  # one teacher-forced pass, where generation would take one for each token
                logits = model(self.collator(groups, Needs()), "pathways").joint.logits
            if not logits.isfinite().all():
                raise UserError(f"The model's outputs are not finite. {get_divergence_advice()}")

    def save_results(self, metrics: dict[str, float]) -> None:
        """Atomically replace the output directory's model with this one, its card and its results.

        Args:
            metrics: The content of `train_results.json`.
        """
        self.check_outputs_finite(FINAL_CHECK_QUESTION_COUNT)
        with self._stage_output(self.run_directory.path, replace_all=True) as staging_directory:
            self.save_model(str(staging_directory), _internal_call=True)
            if self.args.should_save:
                self._build_card().save(staging_directory / model_files.CARD_FILE)
                self.data.prior.save(staging_directory / model_files.PRIOR_FILE)
                (staging_directory / model_files.HISTORY_FILE).write_text(json.dumps(self.history))
                (staging_directory / model_files.RESULTS_FILE).write_text(json.dumps(metrics, indent=2))
                self.state.save_to_json(str(staging_directory / model_files.TRAINER_STATE_FILE))
        if self.args.should_save:
            self.run_directory.delete_earlier_checkpoints()
            self.run_directory.rotate_checkpoints(None, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, replacing only what an earlier save wrote.

        Args:
            output_dir: The directory. Default: the run's.
            _internal_call: Whether `output_dir` is a checkpoint or a staging directory, which is written directly.
        """
        if _internal_call:
            super().save_model(output_dir, _internal_call=True)
            return
        with self._stage_output(Path(output_dir or self.args.output_dir)) as staging_directory:
            super().save_model(str(staging_directory), _internal_call=True)
        if self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self) -> None:
        """Write the model card, with the latest scores, in the output directory."""
        if self.args.should_save:
            with self._stage_output(self.run_directory.path) as staging_directory:
                self._build_card().save(staging_directory / model_files.CARD_FILE)

    @contextmanager
    def _stage_output(self, directory: Path, replace_all: bool = False) -> Iterator[Path]:
        """Yield the staging directory of `directory`. Only the saving process writes to it."""
        if not self.args.should_save:
            yield directory
            return
        output: OutputDirectory = self.run_directory
        with ExitStack() as stack:
            if not (output.is_claimed and is_same_file(directory, output.path)):
                layout = model_files.get_model_layout(self.vqa_model.backbone.kind == "classifier")
                output = OutputDirectory(directory, layout)
                stack.enter_context(output.claim())
            stack.enter_context(explain_write_errors(directory, _get_resume_advice()))
            yield stack.enter_context(output.stage(replace_all))

    def write_model_files(self, directory: str, state_dict: dict[str, Tensor] | None) -> None:
        if self.args.should_save:
            self.vqa_model.write_files(Path(directory), state_dict)

    def write_checkpoint(self) -> None:
        if self.interruption.is_active:  # after a signal, the launcher leaves no time for a forward pass
            self.check_outputs_finite(1)
        step = self.state.global_step
        checkpoint = self.run_directory.path / f"checkpoint-{step}"
        with explain_write_errors(checkpoint, _get_resume_advice()):
            if self.args.should_save:
                self.run_directory.prepare_checkpoint(checkpoint)
                run_record = self.resume_settings | {"train_runtime": self.get_runtime()}
                checkpoints.begin_checkpoint(
                    checkpoint, run_record, self.history, getattr(self.schedule, "difficulty", None)
                )
            self.accelerator.wait_for_everyone()  # no process may write into an earlier run's checkpoint
            super().write_checkpoint()
        if self.args.should_save:
            self.run_directory.rotate_checkpoints(checkpoint, self.state.best_model_checkpoint)

    def write_rng_state(self, directory: str) -> None:
        super().write_rng_state(directory)
        self.accelerator.wait_for_everyone()  # `trainer_state.json` is written next, and marks it as complete

    def load_checkpoint_weights(self, directory: str, model: nn.Module | None = None) -> None:
        if is_sharded(self.accelerator):
            super().load_checkpoint_weights(directory, model)
        else:
            self.vqa_model.load_weights(directory)

    def update_best_step(self, metrics: dict[str, float]) -> bool:
        metric, best_score = self.selection_metric.resolve(metrics), self.state.best_metric
        score, sign = metrics[f"eval_{metric.key}"], 1 if self.args.greater_is_better else -1
        is_selected = sign * score > (-math.inf if best_score is None else sign * best_score)
        if is_selected:
            self.state.best_metric = score
        if metric.name in METRICS_WITH_INTERVALS and self.args.greater_is_better:
            is_selected = not is_significantly_worse(self.history[-1], self.history, metric.name)
        if not is_selected:
            return False
        self.state.best_global_step = self.state.global_step
        self.control.should_save |= bool(self.args.load_best_model_at_end)
        return True

    def load_best_weights(self) -> None:
        if self.state.best_global_step == self.state.global_step:
            return
        logger.info(f"Keeping step {self.state.best_global_step}, which scored best on the validation split.")
        self.scores = {}
        self.accelerator.wait_for_everyone()
        if is_sharded(self.accelerator):
            super().load_best_weights()
        else:
            self.vqa_model.load_weights(self.state.best_model_checkpoint)
