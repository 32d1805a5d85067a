"""BLIP with AUGI on VQA-RAD.

    accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/blip_augi.py

Any flag of `hf-debias train` overrides a default. `--as_classifier true --dataset vqa-cp-v2` gives the set-up of the
AUGI paper's Appendix B.4, though this checkpoint was trained on VQA v2, which has VQA-CP's test questions.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="Salesforce/blip-vqa-base",
        dataset="vqa-rad",
        method="augi",
        lora_r=16,
        learning_rate=5e-4,
        output_dir="blip-augi",
    )
