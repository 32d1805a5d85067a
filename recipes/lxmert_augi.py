"""LXMERT with AUGI on VQA-CP v2, with the batch size and epoch count of the LXMERT paper's VQA fine-tuning.

    accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/lxmert_augi.py

Any flag of `hf-debias train` overrides a default. The regions come from DETR, unless `--features` names the bottom-up
ones that LXMERT was pretrained on. That pretraining included VQA v2, and so most of VQA-CP's test questions.
"""

from hf_debias.cli.train import run_recipe

if __name__ == "__main__":
    run_recipe(
        model_name_or_path="unc-nlp/lxmert-base-uncased",
        dataset="vqa-cp-v2",
        method="augi",
        uncertainty="entropy",
        per_device_train_batch_size=32,
        num_train_epochs=4,
        output_dir="lxmert-augi",
    )
