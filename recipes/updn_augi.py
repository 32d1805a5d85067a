"""UpDn with AUGI and its curriculum on VQA-CP v2, with the hyper-parameters of the AUGI paper's Appendix A.

    accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/updn_augi.py

Any flag of `hf-debias train` overrides a default. `--as_printed true` follows the paper's formulas exactly.
The curriculum lowered accuracy in docs/results.md; `--curriculum false` disables it.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="updn",
        dataset="vqa-cp-v2",
        method="augi",
        uncertainty="entropy",
        curriculum=True,
        optim="adamax",
        learning_rate=2e-3,
        per_device_train_batch_size=512,
        num_train_epochs=15,
        eval_strategy="epoch",
        seed=1111,
        output_dir="updn-augi",
    )
