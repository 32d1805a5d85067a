"""Count the tokens and floating-point operations per question at the 7B size, on the meta device. Nothing is timed.

    python benchmarks/training_flops.py [--family llava]

The shapes are those of the trainer's batches on a GPU, padding included. Plain fine-tuning is counted at its minimum
cost: no padding, logits only at the answer positions, and the half of attention that a causal kernel computes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from harness import timing, workloads
from harness.debias_training import create_trainer
from harness.random_models import FAMILIES, FAMILY_OPTIONS, save_random_model
from hf_debias import DebiasTrainer
from hf_debias.backbones.pretrained import DECODER_LORA_TARGETS
from hf_debias.processing import micro_batching
from hf_debias.processing.batches import CausalLMBatch
from hf_debias.processing.causal_lm_collator import CausalLMCollator

IMAGE_COUNT = 300
REFERENCE_LENGTH = 64  # the cost model is fitted at this sequence length and at twice this length


def count_flops(function: Callable[[], Any]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


class CostModel:
    """The floating-point operations of each component of `family` at the 7B size."""

    def __init__(self, family: str) -> None:
        with torch.device("meta"):
            self.model = AutoModelForImageTextToText.from_config(FAMILIES[family]("7b")[0], attn_implementation="eager")
            get_peft_model(self.model, LoraConfig(r=16, target_modules=DECODER_LORA_TARGETS))
        self.coefficients = {with_backward: self._fit_coefficients(with_backward) for with_backward in (True, False)}
        self.output_head_flops = 2 * self.model.lm_head.weight.numel()  # per position
        self.image_encoder_flops = self._count_image_encoder_flops(family)  # per image

    def _run_language_model(self, length: int, with_backward: bool) -> None:
        language_model = self.model.model.language_model
        with torch.device("meta"), torch.set_grad_enabled(with_backward):
            embeddings = torch.empty(1, length, language_model.config.hidden_size)
            attention_mask = torch.zeros(1, 1, length, length)
            outputs = language_model(inputs_embeds=embeddings, attention_mask=attention_mask, use_cache=False)
            if with_backward:
                outputs.last_hidden_state.sum().backward()

    def _fit_coefficients(self, with_backward: bool) -> tuple[float, float]:
        """Return (a, b) such that a row of L tokens costs exactly a L + b L^2 operations."""
        short_flops, long_flops = (
            count_flops(partial(self._run_language_model, length, with_backward))
            for length in (REFERENCE_LENGTH, 2 * REFERENCE_LENGTH)
        )
        linear_coefficient = (4 * short_flops - long_flops) / (2 * REFERENCE_LENGTH)
        return linear_coefficient, (long_flops - 2 * short_flops) / (2 * REFERENCE_LENGTH**2)

    @torch.no_grad()
    def _count_image_encoder_flops(self, family: str) -> int:
        get_image_features = self.model.model.get_image_features
        if family == "llava":
            return count_flops(lambda: get_image_features(torch.empty(1, 3, 336, 336, device="meta")))
        pixel_values, grid_size = torch.empty(42 * 56, 3 * 2 * 14 * 14, device="meta"), torch.tensor([[1, 42, 56]])
        # The model reads the values of `grid_size`, so it is on the CPU, as are the position ids derived from it.
        self.model.model.visual.rotary_emb.register_forward_pre_hook(
            lambda _, inputs: (inputs[0], inputs[1].to("meta"))
        )
        return count_flops(lambda: get_image_features(pixel_values, grid_size))

    def compute_language_flops(
        self, row_count: int, length: int, with_backward: bool, attention_fraction: float
    ) -> float:
        linear_coefficient, quadratic_coefficient = self.coefficients[with_backward]
        return row_count * (linear_coefficient * length + attention_fraction * quadratic_coefficient * length**2)


def iterate_micro_batches(trainer: DebiasTrainer) -> Iterator[CausalLMBatch]:
    """Yield the backbone's inputs for one epoch. `trainer` must collate in this process, without DataLoader workers."""
    step_batches, collate = [], CausalLMCollator.__call__

    def record_batch(*args: Any, **kwargs: Any) -> CausalLMBatch:
        step_batches.append(collate(*args, **kwargs))
        return step_batches[-1]

    with patch.object(CausalLMCollator, "__call__", record_batch):
        for _ in trainer.get_train_dataloader():
            yield from step_batches
            step_batches.clear()


def count_epoch_totals(trainer: DebiasTrainer, cost_model: CostModel) -> tuple[float, float]:
    """Return the numbers of tokens and floating-point operations in one epoch."""
    attention_fraction = 1.0 if trainer.args.share_images else 0.5
    token_count = flops = 0.0
    for batch in iterate_micro_batches(trainer):
        names = [name for name in ("multimodal_inputs", "question_only_inputs") if batch[name]]
        for name in names:
            shape = batch[name]["input_ids"].shape
            token_count += shape.numel()
            flops += cost_model.compute_language_flops(*shape, name == "multimodal_inputs", attention_fraction)
        flops += len(batch["images"]) * cost_model.image_encoder_flops
        # The output head runs forward for each branch, and backward for the multimodal one.
        flops += (len(names) + 1) * len(batch["labels"]["token_ids"]) * cost_model.output_head_flops
    return token_count, flops


@patch.object(micro_batching, "MAX_PADDING_ON_CPU", micro_batching.MAX_PADDING_ON_GPU)
def main() -> None:
    parser = timing.create_parser(__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="llava")
    family = parser.parse_args().family
    cost_model = CostModel(family)
    with timing.start_benchmark("Training", "Questions an image", "Tokens", "TFLOP", "Ratio") as directory:
        model_name, baseline_flops = save_random_model(directory / "model", family, "reduced"), 0.0
        for name, question_counts, settings in [
            ("plain", [1] * IMAGE_COUNT, {"method": "sft", "share_images": False, "max_batch_tokens": 1}),
            *[("augi", workloads.compute_question_counts(IMAGE_COUNT, mean), {}) for mean in (5.4, 3.6, 1)],
        ]:
            rows = workloads.generate_rows(directory / "images", question_counts)
            settings |= FAMILY_OPTIONS[family] | {"per_device_train_batch_size": 64, "dataloader_num_workers": 0}
            totals = count_epoch_totals(create_trainer(model_name, rows, directory / "run", **settings), cost_model)
            token_count, flops = (total / len(rows) for total in totals)
            baseline_flops = baseline_flops or flops
            mean_count = f"{len(rows) / IMAGE_COUNT:.1f}"
            timing.print_row(name, mean_count, round(token_count), flops / 1e12, baseline_flops / flops)


if __name__ == "__main__":
    main()
