"""LLaVA-1.5-7B with AUGI on VQA-CP v2: the set-up of the AUGI paper's Appendix B.6.

    accelerate launch --config_file accelerate_configs/2xa6000.yaml recipes/llava_augi.py

Any flag of `hf-debias train` overrides a default. `--curriculum true` gives the paper's UACL + AUGI. The paper states
no learning rate, batch size or epoch count, so those depend on the size of the data. Inputs have LLaVA-1.5's training
format: the Vicuna system prompt, and images padded to a square.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="llava-hf/llava-1.5-7b-hf",
        dataset="vqa-cp-v2",
        method="augi",
        uncertainty="entropy",
        lora_r=16,
        output_dir="llava-augi",
    )
