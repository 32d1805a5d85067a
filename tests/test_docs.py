import json
import re
import shlex
import shutil

import pytest

import runs
import tiny
from hf_debias import AUGITrainer
from hf_debias.cli import COMMANDS, main
from hf_debias.data import get_column
from hf_debias.objectives import METHODS

PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").glob("*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_docs_links_have_existing_targets():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    for page, file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{page.name}: {file}#{anchor}"


def list_examples(page, language):
    """Return the page's code blocks in `language`, with a tiny model instead of each real one."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (runs.ROOT / page).read_text(), re.S)
    model = tiny.get_model_options("llava")["model_name_or_path"]
    return [re.sub(r"llava-hf/[\w.-]+|HuggingFaceTB/[\w-]+", model, block) for block in blocks]


def run_commands(page):
    lines = "".join(list_examples(page, "bash")).replace("\\\n", "").splitlines()
    for line in (line for line in lines if line.startswith("hf-debias ")):
        main(shlex.split(line, comments=True)[1:])


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{row['image']},{row['question']},{row['answers'][0]}" for row in runs.get_scenes()["train"]]
    (tmp_path / "questions.csv").write_text("\n".join(["image,question,answer", *rows]))
    for name in ("banana.jpg", "photo.jpg"):
        shutil.copy(get_column(runs.get_scenes()["test"], "image")[0], name)
    return tmp_path


@pytest.mark.parametrize("page", ["README.md", "docs/training.md"])
def test_docs_python_example_trains_model(page, working_directory, monkeypatch):
    monkeypatch.setattr(AUGITrainer, "push_to_hub", lambda trainer: shutil.copytree("llava-augi", "me/llava-augi"))
    namespace = {}
    exec(list_examples(page, "python")[0], namespace)
    assert namespace["trainer"].state.epoch == 3


def test_readme_commands_write_comparison_report(working_directory):
    run_commands("README.md")
    assert "Comparison of sft, augi" in (working_directory / "report.html").read_text()


def test_training_page_commands_train_predict_and_merge(working_directory):
    run_commands("docs/training.md")
    assert len(json.loads((working_directory / "answers.json").read_text())) == len(runs.get_scenes()["train"])
    assert (working_directory / "smolvlm-merged" / "model.safetensors").exists()


def test_evaluation_page_python_examples_score_model(working_directory):
    rows = [row | {"split": split} for split in ("train", "test") for row in runs.get_scenes()[split]]
    (working_directory / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    runs.train_model("llava", "runs/augi", max_steps=1)
    namespace = {}
    exec("\n".join(list_examples("docs/evaluation.md", "python")), namespace)
    assert namespace["scores"]["n"] == len(runs.get_scenes()["test"])


def test_docs_name_only_existing_flags(capsys):
    for command in [*([name] for name in COMMANDS), *(["train", "--method", method] for method in METHODS)]:
        with pytest.raises(SystemExit):
            main([*command, "--help"])
    scripts = "".join(script.read_text() for script in (runs.ROOT / "benchmarks").glob("*.py"))
    valid_flags = set(re.findall(r"--\w+", capsys.readouterr().out + scripts))
    # several-gpus.md also has flags of Accelerate and SLURM, and extending.md those of a custom method.
    pages = [page for page in PAGES if page.name not in ("several-gpus.md", "extending.md")]
    documented_flags = {flag for page in pages for flag in re.findall(r"(?<![\w-])--[a-z]\w+", page.read_text())}
    assert documented_flags - valid_flags == {"--config_file"}  # a flag of `accelerate launch`
