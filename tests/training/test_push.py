"""The checks and the uploaded files of a push. The tests redirect this process's Hub client to the mock."""

import html
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch.distributed.checkpoint
import xxhash
from huggingface_hub import HfApi, ModelCard, constants
from huggingface_hub.errors import HfHubHTTPError
from markdown_it import MarkdownIt
from PIL import Image
from safetensors.torch import load
from transformers.utils.hub import hf_api

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, UserError, VQAModel, load_vqa
from hf_debias.cli import main
from hf_debias.hub.model_card import get_default_dataset_name
from hf_debias.hub.publishing import collect_public_files
from hf_debias.serialization.local_paths import is_local_path
from mock_hub import READ_ONLY_TOKEN, TOKEN, MockHubServer, find_card_errors
from tiny.region_files import create_random_regions, write_region_file

SECRETS = ("zelda", "quimby", "mr88231", "sarcoma")
PRIVATE_QUESTION = "Is Zelda Quimby, record MR88231, sick?"


@pytest.fixture
def hub(monkeypatch):
    with MockHubServer() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        for shared_client in (hf_api(), huggingface_hub.hf_api.api):
            monkeypatch.setattr(shared_client, "endpoint", server.url)
        with monkeypatch.context() as online_patch:
            online_patch.setattr(constants, "HF_HUB_OFFLINE", False)
            online_patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
            yield server


def build_table(directory, rows):
    """Each row is an image index, a question, an answer and optionally a group. Equal indices give identical files."""
    directory.mkdir(exist_ok=True)
    records = []
    for row_index, (image_index, question, answer, *group) in enumerate(rows):
        Image.new("RGB", (48, 48), (9 * image_index, 0, 200)).save(path := directory / f"{row_index}.png")
        records.append({"image": str(path), "question": question, "answer": answer, "group": "".join(group)})
    return load_vqa(records)["train"]


def build_common_rows(question="Is the weld cracked?"):
    return [(index, question, ("yes", "no")[index % 2]) for index in range(10)]


@pytest.fixture
def private_table(tmp_path):
    """The secrets occur in 16 rows: on 8 copies of one image, and on 8 images of one patient."""
    rows = [(10, PRIVATE_QUESTION, "sarcoma")] * 8
    rows += [(index, PRIVATE_QUESTION, "sarcoma", "patient 1") for index in range(11, 19)]
    return build_table(tmp_path / "images", build_common_rows() + rows)


def write_files(files, directory):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def find_leaks(commits, secrets):
    return {
        (name, secret)
        for files in commits
        for name, content in files.items()
        for secret in secrets
        if str(secret).lower().encode() in content.lower()
    }


def run_train_command(**settings):
    main(["train", *runs.format_flags(runs.QUIET | settings)])


# Visibility and access.


@pytest.mark.parametrize("private", [None, True])
def test_push_to_hub_is_refused_for_an_existing_public_repository(private, hub, tmp_path):
    hub.files["me/run"] = {}
    trainer = runs.create_trainer("updn", tmp_path / "run")
    with pytest.raises(UserError, match="me/run is public"):
        trainer.push_to_hub(private=private, blocking=False)
    assert hub.commits == []

    trainer.push_to_hub(private=False)
    with pytest.raises(UserError, match="me/run is public"):
        trainer.push_to_hub(private=private)
    assert len(hub.commits) == 1


def test_push_to_hub_keeps_a_repository_private_when_hub_private_repo_is_none(hub, tmp_path):
    trainer = runs.create_trainer("updn", tmp_path / "run")
    trainer.args.set_push_to_hub("me/other")
    trainer.push_to_hub()
    with pytest.raises(UserError, match="me/other is private"):
        trainer.push_to_hub(private=False)
    assert hub.private == {"me/other": True}


def test_checkpoint_push_uploads_nothing_after_the_repository_becomes_public(hub, tmp_path):
    trainer = runs.create_trainer("updn", tmp_path / "run", push_to_hub=True, save_strategy="steps", max_steps=1)
    hub.private["me/run"] = False
    trainer.train()
    assert "me/run is public" in str(trainer.push_in_progress.jobs[0].exception())
    assert hub.commits == []


@pytest.mark.parametrize(
    ("private", "settings", "message"),
    [
        (False, {}, "me/run is public"),
        (True, {"hub_token": READ_ONLY_TOKEN}, "403.*write access"),
        (True, {"hub_token": READ_ONLY_TOKEN, "hub_model_id": "me/new"}, "403.*write access"),
        (True, {"hub_model_id": "maker/theirs", "hub_private_repo": False}, "403.*write access"),
        (True, {"hub_revision": "missing"}, "Invalid revision"),
    ],
)
def test_push_target_is_refused_before_data_and_weights_load(private, settings, message, hub, tmp_path):
    hub.files |= {"me/run": {}, "maker/theirs": {}}
    hub.private["me/run"] = private
    settings = {"output_dir": str(tmp_path / "run"), "push_to_hub": True, "hub_model_id": "me/run"} | settings
    with pytest.raises(UserError, match=f"(?s){message}"):
        DebiasTrainer("updn", DebiasConfig(**runs.QUIET, **settings), train_dataset=None)
    with pytest.raises(SystemExit, match=f"(?s){message}"):
        run_train_command(**tiny.get_model_options("updn"), **settings, dataset=tmp_path / "missing.csv")


def create_command_settings(directory):
    data = runs.write_jsonl(runs.get_scenes()["train"], directory / "secret-name.jsonl")
    settings = {"dataset": data, "output_dir": directory / "run", "push_to_hub": True, "validation_fraction": 0.3}
    return tiny.get_model_options("llava") | settings | {"per_device_train_batch_size": 8}


def test_train_command_stops_before_training_when_token_is_invalid(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(SystemExit, match="hf auth login"):
        run_train_command(**create_command_settings(tmp_path))
    assert not list(tmp_path.glob("run/*"))


def test_train_command_keeps_local_model_when_push_fails(hub, tmp_path):
    hub.accepts_commits = False
    with pytest.raises(SystemExit, match="(?s)Storage limit reached.*The model is safe in"):
        run_train_command(**create_command_settings(tmp_path))
    assert len(VQAModel.from_pretrained(tmp_path / "run").predict_dataset(runs.get_scenes()["test"])) > 0


def test_train_command_pushes_complete_models_without_paths_tokens_or_questions(hub, tmp_path):
    settings = create_command_settings(tmp_path) | {"method": "augi", "hub_token": TOKEN}
    run_train_command(**settings, hub_strategy="checkpoint", hub_always_push=True, hub_private_repo=False)
    assert hub.private == {"me/run": False}
    assert len(hub.commits) > 2
    assert hub.commits[-1].keys() < hub.commits[0].keys()
    assert "last-checkpoint/optimizer.pt" in hub.commits[0]
    questions = [question.rstrip("?") for question in runs.get_scenes()["train"]["question"]]
    secrets = [tmp_path, settings["model_name_or_path"], "secret-name", TOKEN, *questions]
    assert find_leaks(hub.commits, secrets) == set()


def test_mock_hub_enforces_access_rules(hub):
    HfApi(token=TOKEN).create_repo("me/run", private=True)
    with pytest.raises(HfHubHTTPError, match="409"):
        HfApi(token=TOKEN).create_repo("me/run")
    with pytest.raises(HfHubHTTPError, match="403"):
        HfApi(token=READ_ONLY_TOKEN).upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/run")
    with pytest.raises(ValueError, match="base_model"):
        HfApi(token=TOKEN).upload_file(
            path_or_fileobj=b"---\nbase_model: a b\n---\n", path_in_repo="README.md", repo_id="me/run"
        )
    assert [HfApi(token=token).repo_exists("me/run") for token in (False, READ_ONLY_TOKEN)] == [False, True]


def test_mock_hub_hides_inherited_variables_from_subprocesses(monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "inherited")
    with MockHubServer() as server:
        output = runs.run_python("-c", "import os; print(os.environ.get('HF_HUB_CACHE'))", **server.environment).stdout
    assert output == "None\n"


# Rare words and answers.


@pytest.mark.parametrize(("backbone", "method"), [("updn", "augi"), ("san", "cfvqa"), ("lxmert", "rmlvqa")])
def test_push_withholds_rare_entries_and_keeps_other_answers(backbone, method, hub, private_table, tmp_path, caplog):
    settings = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "save_strategy": "steps", "method": method}
    trainer = runs.train_model(backbone, tmp_path / "run", private_table, private_table, max_steps=2, **settings)
    trainer.push_to_hub()
    files = hub.files["me/run"]
    assert find_leaks(hub.commits, SECRETS) == set()
    assert json.loads(files["answers.json"]) == ["[withheld answer 0]", "no", "yes"]
    assert "sarcoma" in (tmp_path / "run/answers.json").read_text()
    assert "1 of 3 answers" in caplog.text
    assert ("checkpoint-2/optimizer.pt" in files) == (backbone == "lxmert")
    if backbone != "lxmert":
        assert json.loads(files["words.json"]) == ["cracked", "is", "the", "weld"]
        assert len(load(files["checkpoint-2/model.safetensors"])["embedding.weight"]) == 2 + 4
        assert "5 of 9 words" in caplog.text

    table = private_table.select(range(10))
    expected = VQAModel.from_pretrained(tmp_path / "run").predict_dataset(table)
    expected = [row | {"answer": row["answer"].replace("sarcoma", "[withheld answer 0]")} for row in expected]
    runs.assert_same_answers(
        VQAModel.from_pretrained(write_files(files, tmp_path / "pushed")).predict_dataset(table), expected
    )

    card = ModelCard(files["README.md"].decode())
    assert not card.data.eval_results
    assert "describes the complete model" in card.text
    assert "- Answers: 1." in card.text
    assert ModelCard.load(tmp_path / "run/README.md").data.eval_results


def test_push_uploads_complete_vocabularies_with_hub_include_rare_entries(hub, private_table, tmp_path):
    runs.train_model("updn", tmp_path / "run", private_table, max_steps=1, hub_include_rare_entries=True).push_to_hub()
    for name in ("words.json", "answers.json", "model.safetensors"):
        assert hub.files["me/run"][name] == (tmp_path / "run" / name).read_bytes()


@pytest.mark.parametrize(
    ("has_record", "expected_words"),
    [(True, ["cracked", "is", "sick", "the", "weld"]), (False, ["is", "sick"])],
)
def test_push_uses_the_frequencies_of_both_runs_after_continuing(
    has_record, expected_words, hub, private_table, tmp_path
):
    runs.create_trainer("updn", tmp_path / "first", private_table).save_model()
    if not has_record:
        (tmp_path / "first/frequent_entries.json").unlink()
    # The second run has the name on 4 images, which must not be added to the first run's 2.
    rows = build_common_rows("Is it sick?") + [(index, "Zelda?", "sarcoma") for index in range(10, 14)]
    table = build_table(tmp_path / "other-images", rows)
    runs.create_trainer({"model_name_or_path": str(tmp_path / "first")}, tmp_path / "second", table).push_to_hub()
    assert json.loads(hub.files["me/second"]["words.json"]) == expected_words
    assert find_leaks(hub.commits, SECRETS) == set()


# Paths and names.


def test_push_uploads_no_path_or_directory_name_and_resumes(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(tiny.get_model_options("llava")["model_name_or_path"], tmp_path / "secret-base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(config | {"source_dir": "/secret-volume/tokenizer"}))
    Path("secret-weights.txt").touch()
    (method_file := tmp_path / "custom.py").write_text(
        "from dataclasses import dataclass\nfrom pathlib import Path\nfrom hf_debias import Objective\n"
        "class Custom(Objective):\n    @dataclass\n    class Settings(Objective.Settings):\n"
        "        relative: str = 'secret-weights.txt'\n        deleted: Path = Path('/secret-volume/deleted')\n"
    )
    settings = {"model_name_or_path": str(base), "method": f"{method_file}:Custom", "save_strategy": "steps"}
    settings |= {"validation": runs.get_scenes()["test"], "save_steps": 1, "eval_steps": 1}
    hub_settings = {"push_to_hub": True, "hub_strategy": "checkpoint", "hub_token": TOKEN}
    runs.train_model("llava", "secret-study/run", max_steps=1, **settings, **hub_settings).push_to_hub()
    path_hash = xxhash.xxh3_64_hexdigest(str(base).encode())
    assert find_leaks(hub.commits, ["secret-", tmp_path, path_hash, TOKEN]) == set()

    checkpoint = write_files(hub.files["me/run"], tmp_path / "pushed") / "last-checkpoint"
    assert runs.create_trainer("llava", "resumed", max_steps=2, **settings).train(checkpoint).global_step == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_collect_public_files_removes_the_path_from_a_sharded_checkpoint(tmp_path):
    trainer = runs.create_trainer("llava", tmp_path / "run")
    torch.distributed.checkpoint.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "secret/optimizer_0")
    assert b"secret" in (tmp_path / "secret/optimizer_0/.metadata").read_bytes()
    files = collect_public_files(trainer.model.backbone, tmp_path / "secret")
    assert find_leaks([files], ["secret"]) == set()
    assert list(pickle.loads(files["optimizer_0/.metadata"]).state_dict_metadata) == ["weight"]


def test_push_omits_the_hashed_image_id_and_loads_with_reordered_features(hub, tmp_path):
    regions = create_random_regions(range(40, 46))
    stores = {
        "store": regions,
        "reordered": dict(reversed(regions.items())),
        "other": create_random_regions([40], seed=1),
    }
    for name, stored_regions in stores.items():
        main(
            [
                "features",
                f"--files={write_region_file(tmp_path / name, 'bottom-up', stored_regions)}",
                f"--output={tmp_path / name}",
            ]
        )
    rows = [{"image": f"{key}.jpg", "image_id": key, "question": "Red?", "answer": str(key % 2)} for key in regions]
    settings = {"feature_model": None, "features": str(tmp_path / "store")}
    runs.create_trainer("updn", tmp_path / "run", load_vqa(rows)["train"], **settings).push_to_hub()
    assert find_leaks(hub.commits, [xxhash.xxh3_128_hexdigest(b"40")]) == set()

    pushed = write_files(hub.files["me/run"], tmp_path / "pushed")
    VQAModel.from_pretrained(pushed, features=str(tmp_path / "reordered"))
    with pytest.raises(UserError, match="does not hold those"):
        VQAModel.from_pretrained(pushed, features=str(tmp_path / "other"))


def test_is_local_path_rejects_names_and_prompts_when_a_directory_has_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("updn/run").mkdir(parents=True)
    texts = ["updn", "maker/model", "/no_think {question} yes/no", "/", ".", "x" * 5000, "a\0b"]
    paths = ["updn/run", "./updn", "/deleted/model", "~/data", r"C:\data", sys.executable]
    assert [text for text in texts + paths if is_local_path(text)] == paths


def test_default_dataset_name_is_none_for_private_data(hub, tmp_path):
    hub.files |= {"datasets/me/open": {}, "datasets/me/closed": {}}
    hub.private["datasets/me/closed"] = True
    (tmp_path / "patients.csv").touch()
    sources = ["vqa-rad", "me/open", "me/closed", "patients.csv"]
    names = [get_default_dataset_name(source, str(tmp_path), push_to_hub=True) for source in sources]
    assert names == ["vqa-rad", "me/open", None, None]


# The card.


def test_card_is_valid_and_keeps_names_as_text(hub, tmp_path):
    trainer = runs.create_trainer("llava", tmp_path / "run")
    trainer.evaluate(runs.get_scenes()["test"])
    scores = trainer.scores["eval"]
    names = [
        "Weld photos 2026",
        "溶接 写真",
        "1e3",
        "null",
        " ",
        "a/b/c",
        "x\n---\nlicense: mit\n# y\x1b",
        "a|b `c` _d_",
    ]
    names.append(r"[a](b) ![c](d) <img src=x> **e** ~~f~~ &amp; \ {{ g }}")
    for name in names:
        trainer.args.hub_dataset_name = trainer.args.hub_base_model = trainer.model.method = name
        trainer.scores = {name: scores}
        trainer.push_to_hub()
        content = hub.commits[-1]["README.md"].decode()
        assert find_card_errors(content) == []
        card, text = ModelCard(content), " ".join(name.replace("\x1b", "").split())
        assert card.data.eval_results[0].dataset_name == (text or "a private data set")
        page = html.unescape(re.sub("</?a[^>]*>", "", MarkdownIt().enable("table").render(card.text)))
        assert f"<td>{text}</td>" in page
        assert f"with the method {text} of" in page
        if text:
            assert f"trained on {text} with" in page
            assert f"model, {text}, that" in page or f"adapter for {text}." in page
        assert "<img" not in card.text


@pytest.mark.parametrize(("fraction", "expected"), [(0.382, ["38.2"]), (0.0002, ["0.02"]), (0.0, [])])
def test_card_states_the_unreachable_answer_fraction_when_above_zero(fraction, expected, tmp_path):
    trainer = runs.create_trainer("updn", tmp_path)
    trainer.run_metadata["unreachable_answer_fraction"] = fraction
    trainer.create_model_card()
    section = (tmp_path / "README.md").read_text().partition("## Scores")[2]
    assert re.findall("cannot output the answer of (.*)% of", section) == expected
