"""UpDn with BayesVQA on VQA-CP v2, with the BayesVQA paper's batch size, learning rate and weights.

    accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/updn_bayesvqa.py

Any flag of `hf-debias train` overrides a default. `--as_printed true` follows the paper's formulas exactly.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="updn",
        dataset="vqa-cp-v2",
        method="bayesvqa",
        energy_scale=3.0,
        ecl_weight=0.02,
        learning_rate=2e-3,
        per_device_train_batch_size=512,
        output_dir="updn-bayesvqa",
    )
