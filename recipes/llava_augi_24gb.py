"""LLaVA-1.5-7B with AUGI on VQA-CP v2, set up for a single 24 GB GPU.

    accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/llava_augi_24gb.py

The weights take 14 GB in bf16, so activations are recomputed in the backward pass, not stored. On a smaller GPU, add
`--load_in_4bit true`. Any flag of `hf-debias train` overrides a default.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="llava-hf/llava-1.5-7b-hf",
        dataset="vqa-cp-v2",
        method="augi",
        activation_checkpointing=True,
        output_dir="llava-augi",
    )
