"""Unknown flags, ignored flags, `--config` and `--help`."""

import re

import pytest

from hf_debias import UserError
from hf_debias.cli import COMMANDS, main
from hf_debias.cli.arguments.train import parse_train_arguments

TRAIN_FLAGS = ["--model_name_or_path=updn", "--dataset=scenes"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def get_exit_output(capsys):
    def run_command(command):
        with pytest.raises(SystemExit) as error:
            main(command.split())
        return "".join([*capsys.readouterr(), str(error.value)])

    return run_command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((f"{name} --datset x", "Did you mean --dataset?") for name in COMMANDS if name != "demo"),
        ("demo --ouput_dir=x", "Did you mean --output_dir?"),
        ("predict --image-dir x", "Did you mean --image_dir?"),
        ("train --epochs 2", "Did you mean --num_train_epochs?"),
        ("train --model updn", "--model_name_or_path"),
        ("train --method lpf --lpf_gama 2", "Did you mean --lpf_gamma?"),
        ("train --zzzz", "--help lists all flags."),
        ("evaluate --protocol oficial", "maybe you meant 'official'?"),
        ("trian", "maybe you meant 'train'?"),
        ("--verison", "Did you mean --version?"),
    ],
)
def test_command_suggests_valid_name_for_unknown_name(command, expected, get_exit_output):
    assert expected in get_exit_output(command)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("evaluate --dataset d --predictions p --dtype float16", "--dtype has no effect with --predictions"),
        ("evaluate --dataset d --model_name_or_path m --prediction_column a", "--prediction_column has no effect"),
        ("audit --dataset d --device cpu", "--device has no effect without --model_name_or_path"),
        ("audit --dataset d --max_questions 5", "--max_questions has no effect"),
        ("compare a b --split test", "--split has no effect without --dataset"),
        ("features --files f --output o --image_dir i", "--image_dir has no effect with --files"),
        ("audit --dataset missing.csv --load_in_4bit false", "missing.csv does not exist"),
        ("audit --dataset missing.csv --skip_inv", "missing.csv does not exist"),
    ],
)
def test_command_rejects_only_flags_without_effect(command, expected, get_exit_output):
    assert expected in get_exit_output(command)


def test_train_help_lists_twenty_main_flags_first_and_every_flag_once(get_exit_output):
    help_text = get_exit_output("train --method lpf --help")
    sections = re.split(r"^\S.*:\n(?=  -)", help_text, flags=re.M)[1:]
    main_flags, method_flags, *other_flags = (re.findall(r"^  (?:-h, )?--(\w+)", text, re.M) for text in sections)
    assert len(main_flags) == 20 and main_flags[:3] == ["model_name_or_path", "dataset", "output_dir"]
    assert "lpf_gamma" in method_flags
    flags = sum(other_flags, main_flags + method_flags)
    assert len(flags) == len(set(flags))
    assert set(flags) >= vars(parse_train_arguments([*TRAIN_FLAGS, "--method=lpf"], {})[1]).keys() - {"recipe_defaults"}


def parse_config(text, directory):
    (path := directory / "run.yaml").write_text(text)
    return parse_train_arguments([*TRAIN_FLAGS, f"--config={path}"], {})[0]


def test_config_file_converts_scalars_mappings_and_nulls(tmp_path):
    config = parse_config(
        "eval_strategy: no\nlearning_rate: 1e-3\nrun_name: 007\nlora_alpha: ~\nshare_images: no\n"
        "lr_scheduler_kwargs: {num_cycles: 2}\n",
        tmp_path,
    )
    assert (config.eval_strategy, config.learning_rate, config.run_name) == ("no", 1e-3, "007")
    assert (config.lora_alpha, config.share_images, config.lr_scheduler_kwargs) == (None, False, {"num_cycles": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", r"Unknown key in .*run.yaml: lerning_rate. Did you mean learning_rate\?"),
        ("lpf_gamma: 1", "It requires --method lpf"),
        ("- seed", "must contain `name: value` entries"),
        ("seed: [", "not valid YAML"),
    ],
)
def test_config_file_raises_on_invalid_content(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        parse_config(text, tmp_path)


def test_config_file_values_are_checked_against_choices(tmp_path, capsys):
    with pytest.raises(SystemExit):
        parse_config("log_level: warnign", tmp_path)
    assert "maybe you meant 'warning'?" in capsys.readouterr().err
