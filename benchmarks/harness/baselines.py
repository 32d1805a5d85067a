"""Fine-tuning and generation with transformers and TRL alone, using hf_debias's prompt, image settings and LoRA."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from datasets import Image as ImageColumn
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import Trainer, TrainingArguments

from harness.timing import DTYPE, ON_GPU, Measurement, read_clock, time_training
from harness.workloads import Row
from hf_debias import VQAModel

QUESTIONS_PER_STEP = 16
IGNORE_INDEX = -100


def create_user_turn(row: Row) -> dict[str, Any]:
    return {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}


def create_assistant_turn(row: Row) -> dict[str, Any]:
    return {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}


class BaselineRunner:
    """Times the baseline implementations on `model_name`. `options` are those of `VQAModel.from_pretrained`."""

    def __init__(self, model_name: str, output_directory: Path, **options: Any) -> None:
        model = VQAModel.from_pretrained(model_name, dtype=DTYPE, cache_features=False, **options)
        self.model_name, self.output_directory = model_name, output_directory
        self.processor, self.spec = model.processor, model.backbone.pretrained.spec
        self.is_chat_model = bool(self.processor.chat_template)

    def load_model(self) -> Any:
        gc.collect()
        device = "cuda" if ON_GPU else "cpu"
        return self.spec.model_class.from_pretrained(self.model_name, dtype=DTYPE, device_map=device)

    def create_lora_config(self) -> LoraConfig:
        return LoraConfig(r=16, lora_alpha=32, target_modules=self.spec.lora_targets)

    def get_training_arguments(self, batch_size: int) -> dict[str, Any]:
        return {
            "output_dir": str(self.output_directory),
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": max(QUESTIONS_PER_STEP // batch_size, 1),
            "num_train_epochs": 1,
            "activation_checkpointing": False,
            "remove_unused_columns": False,
            "bf16": ON_GPU,
            "use_cpu": not ON_GPU,
            "dataloader_num_workers": 4 if ON_GPU else 0,
            # The default start method is slow to start workers, which would count against the baseline.
            "dataloader_multiprocessing_context": "fork" if ON_GPU else None,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
        }

    def encode_rows(self, rows: Sequence[Row], completions: Sequence[str]) -> Any:
        """Return the model inputs. For a chat model, rows are left-padded so that each ends with its completion."""
        images = [Image.open(row["image"]).convert("RGB") for row in rows]
        if not self.is_chat_model:
            return self.processor(images, [row["question"] for row in rows], padding=True, return_tensors="pt")
        conversations = [[create_user_turn(row)] for row in rows]
        prompts = self.processor.apply_chat_template(conversations, add_generation_prompt=True)
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        image_lists = [[image] for image in images]
        return self.processor(images=image_lists, text=texts, padding=True, padding_side="left", return_tensors="pt")

    def collate_rows(self, rows: Sequence[Row]) -> dict[str, Any]:
        tokenizer = self.processor.tokenizer
        if not self.is_chat_model:
            answers = tokenizer([row["answer"] for row in rows], padding=True, return_tensors="pt")
            return {**self.encode_rows(rows, []), "labels": answers["input_ids"]}
        completions = [f" {row['answer']}{tokenizer.eos_token}" for row in rows]
        batch = dict(self.encode_rows(rows, completions))
        batch["labels"] = torch.full_like(batch["input_ids"], IGNORE_INDEX)
        for row_index, token_ids in enumerate(tokenizer(completions, add_special_tokens=False)["input_ids"]):
            batch["labels"][row_index, -len(token_ids) :] = batch["input_ids"][row_index, -len(token_ids) :]
        return batch

    def time_transformers_trainer(self, rows: list[Row], batch_size: int) -> Measurement:
        model = get_peft_model(self.load_model(), self.create_lora_config())
        args = TrainingArguments(**self.get_training_arguments(batch_size))
        return time_training(Trainer(model, args, self.collate_rows, rows), len(rows))

    def time_trl_trainer(self, rows: list[Row], batch_size: int) -> Measurement:
        from trl import SFTConfig, SFTTrainer

        examples = [
            {"image": row["image"], "prompt": [create_user_turn(row)], "completion": [create_assistant_turn(row)]}
            for row in rows
        ]
        trainer = SFTTrainer(
            self.load_model(),
            SFTConfig(**self.get_training_arguments(batch_size), max_length=None),
            train_dataset=Dataset.from_list(examples).cast_column("image", ImageColumn()),
            processing_class=self.processor,
            peft_config=self.create_lora_config(),
        )
        return time_training(trainer, len(rows))

    def time_trainers(self, rows: list[Row], batch_sizes: Sequence[int]) -> Iterator[tuple[str, Measurement]]:
        """Yield each trainer's label and measurement at its fastest batch size. TRL supports only chat models."""
        self.time_transformers_trainer(rows[:2], 1)  # warm-up
        benchmarks = {"transformers.Trainer": self.time_transformers_trainer}
        if self.is_chat_model:
            benchmarks["TRL SFTTrainer"] = self.time_trl_trainer
        for name, time_trainer in benchmarks.items():
            batch_size, measurement = find_fastest_batch_size(partial(time_trainer, rows), batch_sizes)
            yield f"{name}, batches of {batch_size}", measurement

    @torch.no_grad()
    def time_generation(self, model: Any, rows: list[Row], batch_size: int, max_new_tokens: int) -> Measurement:
        start_time = read_clock()
        for batch in batched(rows, batch_size, strict=False):
            inputs = self.encode_rows(batch, [""] * len(batch)).to(model.device, DTYPE)
            self.processor.batch_decode(model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False))
        return Measurement(len(rows), read_clock() - start_time)


def find_fastest_batch_size(
    run_benchmark: Callable[[int], Measurement], batch_sizes: Sequence[int]
) -> tuple[int, Measurement]:
    """Return the batch size with the highest throughput and its measurement, skipping those that run out of memory."""
    measurements = {}
    for batch_size in batch_sizes:
        with suppress(torch.OutOfMemoryError):
            measurements[batch_size] = run_benchmark(batch_size)
    return max(measurements.items(), key=lambda item: item[1].throughput)
