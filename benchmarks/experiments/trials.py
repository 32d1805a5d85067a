"""Trains and scores one model. Checkpoints and predictions are cached on disk, so an interrupted trial resumes."""

import json
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from experiments.small_lxmert import SMALL_LXMERT, prepare_small_lxmert
from experiments.tasks import Task
from hf_debias import DebiasConfig, DebiasTrainer, VQAModel
from hf_debias.backbones.options import ModelOptions
from hf_debias.evaluation import Run, RunInfo, score_run
from hf_debias.outputs.atomic import write_atomically
from hf_debias.serialization.model_files import RESULTS_FILE

UNTUNED = "untuned"
CONFIG_FIELDS = {setting.name for setting in fields(DebiasConfig)}
MODEL_OPTIONS = {option.name for option in fields(ModelOptions)}
PREDICTION_KEYS = ("question_id", "answer", "truncated")


@dataclass
class Trial:
    task: str
    model: str
    label: str
    settings: dict[str, Any] = field(default_factory=dict)  # both `DebiasConfig` fields and method settings
    seed: int = 0
    grounding: bool = True

    def get_directory(self, output_directory: Path) -> Path:
        slug = re.sub(r"[^a-z0-9.]+", "-", self.label)
        return output_directory / self.task / Path(self.model).name / f"{slug}-seed{self.seed}"

    def get_settings(self, task: Task) -> dict[str, Any]:
        """Return `settings`, with the features of `task` if the model reads regions."""
        reads_regions = self.model in ("updn", "san", "smrl") or "lxmert" in self.model
        return self.settings | ({"features": task.features} if reads_regions and task.features else {})

    def train_model(self, task: Task, output_directory: Path) -> None:
        directory = self.get_directory(output_directory)
        if self.label == UNTUNED or (directory / RESULTS_FILE).exists():
            return
        settings = self.get_settings(task)
        config = DebiasConfig(
            str(directory),
            seed=self.seed,
            disable_tqdm=True,
            logging_steps=0.25,
            overwrite_output_dir=True,
            method_settings={name: value for name, value in settings.items() if name not in CONFIG_FIELDS},
            **{name: value for name, value in settings.items() if name in CONFIG_FIELDS},
        )
        model, peft_config = self.model, None
        if model == SMALL_LXMERT:
            model, peft_config = prepare_small_lxmert(output_directory, config.lora_r)
        DebiasTrainer(model, config, task.splits["train"], peft_config=peft_config).train(resume_from_checkpoint=True)

    def score_model(self, task: Task, output_directory: Path, split: str) -> Run:
        directory = self.get_directory(output_directory)
        # `score_run` predicts on the split, and then on the split with mismatched images.
        prediction_paths = iter([directory / f"{split}.json", directory / f"{split}-mismatched.json"])
        options = {name: value for name, value in self.get_settings(task).items() if name in MODEL_OPTIONS}

        def get_predictions(table: Any) -> list[dict[str, Any]]:
            path = next(prediction_paths)
            if not path.exists():
                model = VQAModel.from_pretrained(self.model if self.label == UNTUNED else directory, **options)
                predictions = model.predict_dataset(table, progress=False)
                records = [{key: prediction[key] for key in PREDICTION_KEYS} for prediction in predictions]
                with write_atomically(path) as temporary_path:
                    temporary_path.write_text(json.dumps(records))
            return json.loads(path.read_bytes())

        return score_run(
            task.splits[split],
            get_predictions,
            train_dataset=task.splits["train"],
            protocol=task.protocol,
            normalize_predictions=task.protocol != "plain",
            grounding=self.grounding,
            info=RunInfo.from_directory(directory, self.label),
        )
