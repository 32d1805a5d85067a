"""`Trainer`'s Hub uploads, for a `VQAModel`."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import ModelCard
from transformers.utils import PushInProgress

from hf_debias.data.splitting.clusters import compute_cluster_ids
from hf_debias.errors import UserError, format_option
from hf_debias.hub.model_card import CardDetails, build_model_card
from hf_debias.hub.publishing import count_withheld_entries, log_upload_limits
from hf_debias.hub.rare_entries import record_frequent_entries
from hf_debias.hub.repository import PushTarget, commit_files, prepare_repository
from hf_debias.hub.upload import build_upload
from hf_debias.model import VQAModel
from hf_debias.serialization.checkpoint_files import is_training_state
from hf_debias.training.config import DebiasConfig
from hf_debias.training.trainer_hooks import HookedTrainer

logger = logging.getLogger(__name__)
_CARD_SETTINGS = ("learning_rate", "num_train_epochs", "seed")
_CHECKPOINT_STRATEGIES = ("checkpoint", "all_checkpoints")
_upload_executor = ThreadPoolExecutor(max_workers=1)  # one thread, so that commits arrive in order


def check_push_target(args: DebiasConfig) -> None:
    """With `push_to_hub`, create the repository and check write access and visibility. No data or model is needed.

    Args:
        args: The run's config. Only the main process sends requests.
    """
    if args.push_to_hub and args.process_index == 0:
        prepare_repository(_build_push_target(args))


def _build_push_target(
    args: DebiasConfig, token: str | None = None, private: bool | None = None, revision: str | None = None
) -> PushTarget:
    # `TrainingArguments.set_push_to_hub` sets `hub_private_repo=None`, which is not a request to publish.
    is_public = (args.hub_private_repo if private is None else private) is False
    repo_id = args.hub_model_id or Path(args.output_dir).resolve().name
    return PushTarget(repo_id, is_public, token or args.hub_token, revision or args.hub_revision)


class HubTrainer(HookedTrainer):
    """Uploads only the model. `Trainer` would upload all of `output_dir`, including reports and predictions."""

    args: DebiasConfig
    hub_model_id: str | None
    push_in_progress: Any
    vqa_model: VQAModel  # `model`, without the wrappers of distributed training
    scores: dict[str, dict[str, Any]]  # by split, of the current weights
    run_metadata: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.push_in_progress = None
        if vocabularies := self.vqa_model.backbone.vocabularies:
            record_frequent_entries(vocabularies, self.train_dataset, compute_cluster_ids(self.train_dataset))
        if self.args.push_to_hub and self.is_world_process_zero():
            log_upload_limits(self.vqa_model.backbone, self.args.hub_base_model, self.args.hub_include_rare_entries)
            if self.args.hub_strategy in _CHECKPOINT_STRATEGIES and "words" in self._count_withheld_entries():
                logger.warning(
                    "The uploaded checkpoints will load but not resume: their training state covers the withheld "
                    f"words, so it stays local unless you pass {format_option('hub_include_rare_entries', True)}."
                )

    def _get_repository_name(self) -> str:
        return self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).resolve().name

    def _build_card(self) -> ModelCard:
        model = self.vqa_model
        return build_model_card(model.backbone, model.objective, self._get_repository_name(), self._get_card_details())

    def _get_card_details(self) -> CardDetails:
        model, args = self.vqa_model, self.args
        settings = self.run_metadata | {name: getattr(args, name) for name in _CARD_SETTINGS}
        if args.curriculum:
            settings |= {name: value for name, value in vars(args).items() if name.startswith("curriculum")}
        return CardDetails(
            model.method,
            args.hub_base_model,
            args.hub_dataset_name,
            settings,
            self.scores,
            self.run_metadata["unreachable_answer_fraction"],
        )

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self.hub_model_id = prepare_repository(_build_push_target(self.args, token, private))

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        """Upload the model and its card.

        Args:
            commit_message: The commit's title.
            blocking: Whether to wait for the upload.
            token: A token with write access. Default: `hub_token`.
            revision: The branch to commit to. Default: `hub_revision`.
            private: Only `False` uploads to a public repository. Default: `hub_private_repo`.

        Returns:
            The commit, or its `Future` if not `blocking`; `None` in all but the main process.
        """
        target = _build_push_target(self.args, token, private, revision)
        with TemporaryDirectory() as directory:
            self.save_model(directory, _internal_call=True)  # all processes take part in gathering sharded weights
            if not self.is_world_process_zero():
                return None
            try:
                self.hub_model_id = prepare_repository(target)
                log_upload_limits(self.vqa_model.backbone, self.args.hub_base_model, self.args.hub_include_rare_entries)
                files = self._collect_files(Path(directory))
                if not blocking:
                    return self._commit_in_background(target, files, commit_message)
                self.wait_for_push()
                return commit_files(target, files, commit_message)
            except UserError as error:
                raise UserError(
                    f"{error}\nThe model is safe in {self.args.output_dir}; call push_to_hub() or resume the run to "
                    "retry."
                ) from error

    def push_checkpoint(self, directory: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if self.push_in_progress and not self.push_in_progress.is_done() and not self.args.hub_always_push:
            return
        checkpoint = Path(directory)
        checkpoint_files = self._collect_files(checkpoint)
        files = {name: content for name, content in checkpoint_files.items() if not is_training_state(name)}
        if self.args.hub_strategy in _CHECKPOINT_STRATEGIES:
            prefix = "last-checkpoint" if self.args.hub_strategy == "checkpoint" else checkpoint.name
            files |= {f"{prefix}/{name}": content for name, content in checkpoint_files.items()}
        message = f"Training in progress, step {self.state.global_step}"
        self._commit_in_background(_build_push_target(self.args), files, message)

    def _count_withheld_entries(self) -> dict[str, int]:
        return count_withheld_entries(self.vqa_model.backbone, self.args.hub_include_rare_entries)

    def _collect_files(self, directory: Path) -> dict[str, bytes]:
        model, repository, details = self.vqa_model, self._get_repository_name(), self._get_card_details()
        return build_upload(
            model.backbone, model.objective, directory, repository, details, self.args.hub_include_rare_entries
        )

    def _commit_in_background(self, target: PushTarget, files: dict[str, bytes], message: str) -> Future:
        upload = _upload_executor.submit(commit_files, target, files, message)
        upload.add_done_callback(_warn_if_failed)
        self.push_in_progress = PushInProgress([upload])
        return upload


def _warn_if_failed(upload: Future) -> None:
    if not upload.cancelled() and upload.exception():
        logger.warning(f"A background push failed: {upload.exception()}")
