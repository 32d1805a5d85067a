"""Measure accuracy with the adapter disabled up to the last image token, as in PEFT's activated LoRA.

    python benchmarks/activated_lora.py

The adapter's output is masked at those positions, which reproduces that method's answers but not its speedup.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from experiments.queue import run_experiment
from experiments.results import format_markdown
from experiments.studies import DEMO_SETTINGS, SMOLVLM, Experiment, create_method_variants
from hf_debias.backbones.generative.causal_lm import CausalLMBackbone

run_with_unmasked_adapter = CausalLMBackbone._run_language_model


def run_with_masked_adapter(backbone: CausalLMBackbone, input_ids: Tensor, *inputs: Any) -> Tensor:
    remaining_image_token_counts = (input_ids == backbone.image_token_id).flip(1).cumsum(1).flip(1)
    adapter_mask = (remaining_image_token_counts == 0)[..., None]
    hooks = [
        module.register_forward_hook(lambda _module, _inputs, output: output * adapter_mask)
        for name, module in backbone.pretrained.base_model.named_modules()
        if name.endswith("lora_B.default")
    ]
    try:
        return run_with_unmasked_adapter(backbone, input_ids, *inputs)
    finally:
        for hook in hooks:
            hook.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/debiasing"), help="For data and models.")
    args = parser.parse_args()

    variants = create_method_variants("augi")
    baseline = Experiment(
        "scenes", SMOLVLM, variants, DEMO_SETTINGS, seed_count=3, baselines=("augi",), grounding_seed_count=0
    )
    run_experiment(baseline, args)  # its results are cached on disk, so the patch below affects only the new variant
    with patch.object(CausalLMBackbone, "_run_language_model", run_with_masked_adapter):
        comparison = replace(baseline, variants=variants | {"augi, activated": {"method": "augi"}})
        print(format_markdown(run_experiment(comparison, args)))


if __name__ == "__main__":
    main()
