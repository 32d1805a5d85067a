"""`VQAModel`: loading, saving and answering."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, overload

import torch
from accelerate.utils import send_to_device
from huggingface_hub import CommitInfo
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_debias import __version__
from hf_debias.backbones.base import Backbone
from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.source import ModelSource
from hf_debias.data import convert_to_table, get_column
from hf_debias.data.examples import Answer, VQAExample, create_examples
from hf_debias.data.images.decoding import load_image
from hf_debias.data.images.records import fit_scale_on_records
from hf_debias.data.validation import MAX_TEXT_CHARACTERS, check_model_inputs, inspect_table
from hf_debias.errors import UserError
from hf_debias.hub.model_card import CardDetails
from hf_debias.hub.publishing import log_upload_limits
from hf_debias.hub.repository import PushTarget, commit_files, prepare_repository
from hf_debias.hub.upload import build_upload
from hf_debias.objectives import (
    Objective,
    create_settings,
    get_inference_method,
    get_objective_class,
    get_settings_class,
)
from hf_debias.outputs.directories import OutputDirectory
from hf_debias.pathways import Pathways
from hf_debias.processing.batches import ObjectiveInputs
from hf_debias.processing.micro_batching import MicroBatch, MicroBatchPlanner
from hf_debias.serialization.manifest import FORMAT_VERSION, Manifest
from hf_debias.serialization.model_files import (
    HEADS_FILE,
    MANIFEST,
    TRAINED_QUESTIONS_FILE,
    get_model_layout,
    list_model_directories,
)
from hf_debias.serialization.weights import (
    check_finite,
    get_divergence_advice,
    load_module_weights,
    read_trained_questions,
    read_weights,
)

# Each of a generator's questions adds logits over the whole vocabulary and a row to the attention mask.
INFERENCE_BATCH_SIZES = {"generator": 64, "classifier": 512}

Task = Literal["loss", "answer", "uncertainty", "pathways"]


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Select a device.

    Args:
        device: The user's choice, if any.

    Returns:
        `device`, or else the accelerator if there is one, or else the CPU.
    """
    return torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")


class VQAModel(nn.Module):
    """A backbone and the objective that it is trained with.

    Args:
        backbone: Computes `Pathways` and answers.
        objective: Computes the loss and the answers' scores.
        method: The name of the training method.
        directory: Where the model was loaded from, if `save_pretrained` wrote it.

    Example:
        >>> answer = VQAModel.from_pretrained("me/llava-augi").predict("banana.jpg", "What color is the banana?")
        >>> answer, answer.confidence
    """

    def __init__(
        self, backbone: Backbone[Any], objective: Objective, method: str, directory: Path | None = None
    ) -> None:
        super().__init__()
        self.backbone, self.objective = backbone, objective
        self.method, self.directory = method, directory
        self.unreachable_answer_fraction: float | None = None  # of the training questions

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] | nn.Module,
        *,
        device: str | torch.device | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> VQAModel:
        """Load a fine-tuned model, a PEFT adapter or an untuned model.

        Args:
            name: A Hub id, a directory or a loaded transformers model.
            device: Default: the accelerator, if there is one.
            revision: The Hub revision of `name`. It is the same as the option `model_revision`.
            token: The Hub token for all downloads, the base model's included. Default: the stored one.
            cache_dir: The Hub cache for all downloads.
            options: Any of `ModelOptions`, such as `load_in_4bit` or `dtype`.

        Returns:
            The model, in evaluation mode.
        """
        if revision and options.setdefault("model_revision", revision) != revision:
            raise UserError(f"revision is {revision!r}, but model_revision is {options['model_revision']!r}. Omit one.")
        hub_keywords = {key: value for key, value in (("token", token), ("cache_dir", cache_dir)) if value is not None}
        source = ModelSource.identify(name, BackboneOptions.from_keywords(options, hub_keywords))
        manifest, kind = source.manifest, source.backbone_class.kind
        if not manifest and kind == "classifier":
            raise UserError(f"{name} has no answers to choose from until it is trained. Run `hf-debias train` first.")
        method = manifest.inference_method if manifest else "sft"
        setting_names = [setting.name for setting in fields(get_settings_class(method))]
        settings = create_settings(
            method, manifest.get_settings(setting_names, f"{name}/{MANIFEST}") if manifest else {}
        )
        backbone = source.load(resolve_device(device))
        objective = get_objective_class(method, kind, settings)(settings, backbone.layout).to(backbone.device)
        if not manifest:
            return cls(backbone, objective, "untuned").eval()
        directory = source.fetch_directory()
        # A user-defined objective has heads that inference does not use.
        load_module_weights(objective, directory / HEADS_FILE, ignore_extra=manifest.method != method)
        model = cls(backbone, objective, manifest.method, directory)
        model.unreachable_answer_fraction = manifest.unreachable_answer_fraction
        return model.eval()

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.backbone.device

    @property
    def processor(self) -> Any:
        """The pretrained model's processor or tokenizer; `None` for a model that is trained from scratch."""
        return self.backbone.pretrained.processor if self.backbone.pretrained else None

    @property
    def needs_images(self) -> bool:
        """False if stored features replace the image files."""
        return self.backbone.needs_images

    @property
    def max_aspect_ratio(self) -> int:
        """The limit of the image processor."""
        return self.backbone.max_aspect_ratio

    @cached_property
    def trained_questions(self) -> list[str] | None:
        """The keys of the questions that this model and those that it started from were trained on, if recorded."""
        base_name = self.backbone.base_model and self.backbone.base_model[0]
        return read_trained_questions(list_model_directories([self.directory, base_name]))

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], state_dict: Mapping[str, Tensor] | None = None
    ) -> None:
        """Write the trained weights and all that loading needs, replacing only what an earlier save wrote.

        Args:
            save_directory: The directory. The files appear together or not at all.
            state_dict: The gathered weights, where they are sharded.
        """
        output = OutputDirectory(Path(save_directory), get_model_layout(self.backbone.kind == "classifier"))
        with output.claim(), output.stage(replace_all=False) as staging_directory:
            self.write_files(staging_directory, state_dict)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str = "Upload model",
        private: bool | None = True,
        token: str | None = None,
        revision: str | None = None,
        hub_base_model: str | None = None,
        hub_dataset_name: str | None = None,
        hub_include_rare_entries: bool = False,
    ) -> CommitInfo:
        """Upload the model with a new card. A trainer's `push_to_hub` also reports its run's settings and scores.

        Args:
            repo_id: `namespace/name`, or a name in the namespace of the token's owner.
            commit_message: The commit's title.
            private: Only `False` uploads to a public repository.
            token: A token with write access. Default: the stored one.
            revision: The branch to commit to.
            hub_base_model: The Hub id to record for a base model that was loaded from a directory.
            hub_dataset_name: What the card calls the training data.
            hub_include_rare_entries: Whether to upload a classifier's rare words and answers.

        Returns:
            The commit.
        """
        target = PushTarget(repo_id, private is False, token, revision)
        details = CardDetails(
            self.method, hub_base_model, hub_dataset_name, unreachable_answer_fraction=self.unreachable_answer_fraction
        )
        with TemporaryDirectory() as directory:
            self.write_files(Path(directory))
            full_id = prepare_repository(target)
            files = build_upload(
                self.backbone, self.objective, Path(directory), full_id, details, hub_include_rare_entries
            )
        log_upload_limits(self.backbone, hub_base_model, hub_include_rare_entries)
        return commit_files(target, files, commit_message)

    def write_files(self, directory: Path, state_dict: Mapping[str, Tensor] | None = None) -> None:
        """Write the files of `save_pretrained`, without locking or staging.

        Args:
            directory: A directory that the caller owns.
            state_dict: The gathered weights, where they are sharded.
        """
        directory.mkdir(parents=True, exist_ok=True)
        backbone_state, objective_state = None, self.objective.state_dict()
        if state_dict is not None:
            backbone_state, objective_state = (_select_prefix(state_dict, name) for name in ("backbone.", "objective."))
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            package_version=__version__,
            family=self.backbone.family,
            method=self.method,
            inference_method=get_inference_method(type(self.objective)),
            settings=asdict(self.objective.settings),
            backbone=self.backbone.save(directory, backbone_state),
            pixel_scale=self.backbone.pixel_scale,
            unreachable_answer_fraction=self.unreachable_answer_fraction,
        )
        save_file(objective_state, directory / HEADS_FILE)
        for path in directory.glob("*.safetensors"):
            check_finite(read_weights(path))
        self.write_trained_questions(directory)
        manifest.save(directory)

    def write_trained_questions(self, directory: Path) -> None:
        """Write the record by which evaluation excludes the training questions, if there is one.

        Args:
            directory: The model's directory.
        """
        if self.trained_questions is not None:
            (directory / TRAINED_QUESTIONS_FILE).write_text(json.dumps(self.trained_questions))

    def load_weights(self, directory: str | os.PathLike[str]) -> None:
        """Replace the trained weights.

        Args:
            directory: A checkpoint of this same model.
        """
        self.backbone.load_weights(Path(directory))
        load_module_weights(self.objective, Path(directory) / HEADS_FILE)

    def compute_unreachable_fraction(self, answers: Sequence[str]) -> float:
        """Measure how many answers the model cannot output, such as those that are not its classes.

        Args:
            answers: One answer for each question.

        Returns:
            The fraction of `answers`.
        """
        unreachable_answers = self.backbone.collator.find_unreachable_answers(list(set(answers)))
        return sum(answer in unreachable_answers for answer in answers) / len(answers)

    def fit_pixel_scale(self, dataset: Any) -> None:
        """Give a model that was not trained on deep images one mapping to 8 bits for all of them.

        Args:
            dataset: Rows whose images have the value range of those to be answered.
        """
        if self.backbone.pixel_scale or not self.backbone.image_encoder:
            raise UserError("This model has a pixel scale already, or reads no images. Do not call fit_pixel_scale.")
        table, records = inspect_table(
            convert_to_table(dataset), need_answers=False, max_aspect_ratio=self.max_aspect_ratio
        )
        self.backbone.image_encoder.loader.pixel_scale = fit_scale_on_records(records, get_column(table, "image"))

    @overload
    def predict(self, image: Any, question: str) -> Answer: ...
    @overload
    def predict(self, image: Any, question: list[str]) -> list[Answer]: ...
    def predict(self, image: Any, question: str | list[str]) -> Answer | list[Answer]:
        """Answer questions about one image.

        Args:
            image: A path, bytes or a PIL image.
            question: One question, or a list of them.

        Returns:
            The answer, or a list of them.
        """
        texts = [question] if isinstance(question, str) else question
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise UserError(f"A question must be some text, but got {question!r:.200}.")
        if (length := max(map(len, texts), default=0)) > MAX_TEXT_CHARACTERS:
            raise UserError(f"A question has {length:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}. Shorten it.")
        # Decoding here also keeps single images out of the feature cache.
        decoded_image = load_image(image, self.backbone.pixel_scale, self.max_aspect_ratio)
        examples = [VQAExample(decoded_image, text.strip(), index=index) for index, text in enumerate(texts)]
        answers = self.answer_micro_batches(self.plan_micro_batches(examples))
        return answers[0] if isinstance(question, str) else [answers[index] for index in range(len(texts))]

    def predict_dataset(self, dataset: Any, *, progress: bool = True) -> list[dict[str, Any]]:
        """Answer the questions of a data set.

        Args:
            dataset: A split from `load_vqa`, or any rows with `image` and `question`.
            progress: Whether to show a progress bar.

        Returns:
            For each row: `question_id`, `answer`, `confidence`, `truncated` and the answer's other details.
        """
        table = convert_to_table(dataset)
        check_model_inputs(table, need_images=self.needs_images, max_aspect_ratio=self.max_aspect_ratio)
        answers = self.answer_micro_batches(self.plan_micro_batches(create_examples(table)), progress=progress)
        return [
            {"question_id": question_id, **answers[index].to_dict()}
            for index, question_id in enumerate(get_column(table, "question_id"))
        ]

    def create_planner(self) -> MicroBatchPlanner:
        """Return the planner of this model's micro-batches."""
        backbone = self.backbone
        return MicroBatchPlanner(
            backbone.collator, backbone.options.max_batch_tokens, backbone.shares_images, self.device.type
        )

    def plan_micro_batches(self, examples: Sequence[VQAExample], batch_size: int | None = None) -> list[MicroBatch]:
        """Partition examples into forward passes for inference.

        Args:
            examples: The examples.
            batch_size: The maximum number of questions in a micro-batch of several images.

        Returns:
            The micro-batches.
        """
        if self.backbone.regions:
            self.backbone.regions.loader.check_references(examples)
        planner, batch_size = self.create_planner(), batch_size or INFERENCE_BATCH_SIZES[self.backbone.kind]
        return planner.create_micro_batches(planner.group_by_image(examples), batch_size)

    @torch.no_grad()
    def answer_micro_batches(self, micro_batches: Sequence[MicroBatch], *, progress: bool = False) -> dict[int, Answer]:
        """Answer planned examples.

        Args:
            micro_batches: Results of `plan_micro_batches`.
            progress: Whether to show a progress bar.

        Returns:
            The answers, by `VQAExample.index`.
        """
        self.eval()
        answers: dict[int, Answer] = {}
        total = sum(len(group) for groups in micro_batches for group in groups)
        with tqdm(total=total, desc="Answering", unit="question", disable=not progress, leave=False) as progress_bar:
            for groups in micro_batches:
                indices = [example.index for group in groups for example in group]
                batch = self.backbone.collator(groups, self.objective.inference_needs, with_labels=False)
                answers.update(zip(indices, self(batch, "answer"), strict=True))
                progress_bar.update(len(indices))
        return answers

    def forward(self, inputs: Any, task: Task = "loss") -> Any:
        """Run the model. All work on the weights passes through here, where DDP, FSDP and autocast hook in.

        Args:
            inputs: For "answer", an unlabeled batch from `backbone.collator`. Otherwise `ObjectiveInputs`.
            task: What to return.

        Returns:
            For "loss", the loss terms and the logged values, each with one entry for each question. For "answer",
            the answers. For "uncertainty", one value for each question. For "pathways", the `Pathways`.
        """
        inputs = send_to_device(inputs, self.device)
        if task == "answer":
            return self._generate_answers(inputs)
        pathways = self._compute_pathways(inputs)
        if task == "pathways":
            return pathways
        if task == "uncertainty":
            return self._call_in_fp32(self.objective.compute_uncertainty, pathways)
        return self._call_in_fp32(self.objective, pathways), pathways.notes

    def activation_checkpointing_enable(self, **settings: Any) -> None:
        """Enable activation checkpointing, with the `settings` of the transformers method of this name."""
        self.backbone.activation_checkpointing_enable(**settings)

    def _generate_answers(self, batch: Any) -> list[Answer]:
        answers, metrics = self.backbone.generate_answers(batch, partial(self._call_in_fp32, self.objective.scores))
        if not all(math.isfinite(answer.confidence) for answer in answers):
            raise UserError(f"The model's outputs are not finite. {get_divergence_advice()}")
        for name, values in self._call_in_fp32(self.objective.compute_answer_details, metrics).items():
            for answer, value in zip(answers, values.tolist(), strict=True):
                answer.details[name] = value
        return answers

    def _compute_pathways(self, inputs: ObjectiveInputs[Any]) -> Pathways:
        pathways = self.backbone(inputs["batch"])
        pathways.progress, pathways.seeds = inputs["progress"], inputs["seeds"]
        if inputs["prior"]:
            *indices, values = inputs["prior"]
            pathways.counted_prior = torch.zeros_like(pathways.joint.logits).index_put_(tuple(indices), values.float())
        return pathways

    def _call_in_fp32[Result](self, function: Callable[[Any], Result], argument: Any) -> Result:
        with torch.autocast(self.device.type, enabled=False):
            return function(argument)


def _select_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
