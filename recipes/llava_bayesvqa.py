"""LLaVA-1.5-7B with BayesVQA on VQA-CP v2. The paper has no generative model; the two weights are its best values.

    accelerate launch --config_file accelerate_configs/2xa6000.yaml recipes/llava_bayesvqa.py

Any flag of `hf-debias train` overrides a default.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="llava-hf/llava-1.5-7b-hf",
        dataset="vqa-cp-v2",
        method="bayesvqa",
        energy_scale=3.0,
        ecl_weight=0.02,
        lora_r=16,
        output_dir="llava-bayesvqa",
    )
