"""The named benchmarks, loaded from local files and from a loopback server that mocks every download host."""

import io
import json
import random
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from hf_debias.data import get_column, load_vqa
from hf_debias.data.benchmarks import downloads, image_sets, radiology, shortcut_sets, vqa, vqa_cp
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError

QUESTION_IDS = {"train2014": [10, 11, 20], "val2014": [30, 31, 40], "test-dev2015": [50], "test2015": [50, 60]}
VQA_CP_TEST_IDS = [11, 30]


def build_questions(ids):
    return [
        {"question_id": question_id, "image_id": question_id // 10, "question": "What color is the cat?"}
        for question_id in ids
    ]


def build_annotations(ids):
    labels = {"question_type": "what color is the", "answer_type": "other"}
    return [
        {
            "question_id": question_id,
            "answers": [{"answer": f"A{question_id}", "answer_confidence": "yes", "answer_id": 1}],
        }
        | labels
        for question_id in ids
    ]


def build_zip(members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name, content in members.items():
            file.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return archive.getvalue()


def build_published_files(image):
    files = {"counterexamples.json": b"[30]", "hard.json": b"[40]"}
    for version, prefix in ((1, ""), (2, "v2_")):
        files[f"qid2type_cpv{version}.json"] = json.dumps(dict.fromkeys(VQA_CP_TEST_IDS, "other")).encode()
        for archive_split in ("Train", "Val", "Test"):
            coco_splits = [split_name for split_name in QUESTION_IDS if split_name.startswith(archive_split.lower())]
            files[f"{prefix}Questions_{archive_split}_mscoco.zip"] = build_zip(
                {
                    f"{prefix}OpenEnded_mscoco_{coco_split}_questions.json": {
                        "questions": build_questions(QUESTION_IDS[coco_split])
                    }
                    for coco_split in coco_splits
                }
            )
            files[f"{prefix}Annotations_{archive_split}_mscoco.zip"] = build_zip(
                {
                    f"{prefix}mscoco_{coco_split}_annotations.json": {
                        "annotations": build_annotations(QUESTION_IDS[coco_split])
                    }
                    for coco_split in coco_splits
                }
            )
    for split_name, ids in QUESTION_IDS.items():
        files[f"{split_name}.zip"] = build_zip(
            {f"{split_name}/COCO_{split_name}_{question_id // 10:012}.jpg": image for question_id in ids}
        )
    rows = [
        {"image_name": "s.jpg", "question": "Q", "answer": 1, "phrase_type": phrase_type}
        for phrase_type in ("para", "test_para")
    ]
    files[image_sets.VQA_RAD_ARCHIVE.name] = build_zip({"in/VQA_RAD Dataset Public.json": rows, "in/img/s.jpg": image})
    return files | dict.fromkeys(["train.json", "test.json"], json.dumps(rows).encode())


@pytest.fixture(autouse=True)
def mock_server(monkeypatch, write_image, caplog):
    """Redirect every download to a loopback server, and patch the published counts to match its small files."""
    mock_server = SimpleNamespace(
        files=build_published_files(write_image("cat.jpg").read_bytes()),
        requested_names=[],
        truncated_names=set(),
        unlogged_names=[],
    )
    mock_server.offsets, mock_server.supports_ranges, mock_server.response_bytes = [], True, None

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            content = mock_server.files.get(name, b"")
            offset = int(self.headers.get("Range", "0").strip("bytes=-")) if mock_server.supports_ranges else 0
            mock_server.requested_names.append(name)
            mock_server.offsets.append(offset)
            if f"{name} (about" not in caplog.text:
                mock_server.unlogged_names.append(name)
            self.send_response(404 if not content else 416 if offset >= len(content) else 206 if offset else 200)
            if offset:
                self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(content[offset:])))
            self.end_headers()
            self.wfile.write(
                content[offset : len(content) // 2 if name in mock_server.truncated_names else None][
                    : mock_server.response_bytes
                ]
            )

        def log_message(self, *_):
            pass

    download_file = downloads._download_file
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        base_url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            downloads,
            "_download_file",
            lambda download: download_file(replace(download, url=f"{base_url}/{download.name}")),
        )
        monkeypatch.setattr(downloads.shutil, "disk_usage", lambda _: SimpleNamespace(free=1e12))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for version in (1, 2):
            monkeypatch.setitem(
                vqa.QUESTION_COUNTS, version, {split_name: len(ids) for split_name, ids in QUESTION_IDS.items()}
            )
            monkeypatch.setitem(vqa_cp.QUESTION_COUNTS, version, {"train": 4, "test": 2})
        subset_files = {subset: (name, 1) for subset, (name, _) in shortcut_sets.VQA_CE_SUBSET_FILES.items()}
        monkeypatch.setattr(shortcut_sets, "VQA_CE_SUBSET_FILES", subset_files)
        monkeypatch.setattr(radiology, "VQA_RAD_COUNTS", {"train": 1, "test": 1})
        monkeypatch.setattr(radiology, "VQA_RAD_CP_COUNTS", {"train": 2, "test": 2})
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield mock_server
        server.shutdown()


def get_question_ids(splits):
    return {name: get_column(table, "question_id") for name, table in splits.items()}


@pytest.mark.parametrize("name", ["vqa-v1", "vqa-v2"])
def test_load_vqa_logs_size_before_downloading(mock_server, name, caplog):
    caplog.set_level("WARNING", "hf_debias")  # Python's default level.
    splits = load_vqa(name)
    assert list(splits) == ["train", "test", "test-dev2015", "test2015"]
    assert list(get_question_ids(splits).values()) == list(QUESTION_IDS.values())
    assert (splits["test"][0]["answers"], splits["test2015"][0]["answers"]) == (["A30"], [])
    assert splits["test2015"][0]["question_type"] == "what color is the"
    assert "5 files to download, about 53 MB in total" in caplog.text
    assert (len(set(mock_server.requested_names)), mock_server.unlogged_names) == (5, [])


@pytest.mark.parametrize("name", ["vqa-cp-v1", "vqa-cp-v2"])
def test_load_vqa_rebuilds_vqa_cp_from_vqa_and_test_ids(name):
    splits = load_vqa(name)
    assert get_question_ids(splits) == {"train": [10, 20, 31, 40], "test": VQA_CP_TEST_IDS}
    assert get_column(splits["test"], "answers") == [["A11"], ["A30"]]


def test_load_vqa_raises_on_incomplete_local_test_id_list(write_file):
    write_file("data/qid2type_cpv2.json", {"11": "other"})
    with pytest.raises(UserError, match="has 1 test questions, and the published benchmark has 2"):
        load_vqa("vqa-cp-v2", data_dir="data")


def test_load_vqa_labels_vqa_ce_subsets():
    assert get_column(load_vqa("vqa-ce")["test"], "subsets") == [["counterexample"], ["easy"], ["hard"]]


@pytest.mark.parametrize("name", ["vqa-cp-v2", "vqa-rad", "vqa-rad-cp"])
def test_load_vqa_works_offline_after_first_validation(mock_server, name, monkeypatch):
    online_rows = [validate_table(table).to_list() for table in load_vqa(name).values()]
    assert len(online_rows) == 2 and len(mock_server.requested_names) == len(set(mock_server.requested_names))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    mock_server.files.clear()
    assert [validate_table(table).to_list() for table in load_vqa(name).values()] == online_rows


def test_validate_table_downloads_only_required_image_archives(mock_server):
    test = validate_table(load_vqa("vqa-v2")["test"], need_images=False)
    mock_server.requested_names.clear()
    assert not Path(test[0]["image"]).exists()
    validate_table(test)
    assert mock_server.requested_names == ["val2014.zip"]


def test_load_vqa_prefers_local_files_to_downloads(mock_server, write_file, write_image, caplog):
    for split, ids in {"train": [10], "test": [30, 31]}.items():
        write_file(f"data/cp/vqacp_v2_{split}_questions.json", build_questions(ids))
        write_file(f"data/cp/vqacp_v2_{split}_annotations.json", build_annotations(ids))
    write_image("data/coco/train2014/COCO_train2014_000000000001.jpg")
    write_image("data/coco/val2014/COCO_val2014_000000000003.jpg")
    splits = load_vqa("vqa-cp-v2", data_dir="data")
    assert [len(validate_table(table)) for table in splits.values()] == [1, 2]
    assert not mock_server.requested_names
    assert "cannot be compared with published ones" in caplog.text
    with pytest.raises(UserError, match="vqa-cp-v2 has no column 'patient'"):
        load_vqa("vqa-cp-v2", data_dir="data", columns={"group": "patient"})


def test_load_vqa_does_not_download_local_archives(mock_server, write_file, caplog):
    for name in ("v2_Questions_Val_mscoco.zip", "v2_Annotations_Val_mscoco.zip", "val2014.zip"):
        write_file(f"data/{name}", mock_server.files[name])
    splits = load_vqa("vqa-v2", data_dir="data")
    assert get_question_ids(splits) == {"test": QUESTION_IDS["val2014"]}
    with pytest.raises(UserError, match="Missing image: 3"):
        validate_table(splits["test"])
    assert "val2014.zip. Unzip it" in caplog.text
    assert not mock_server.requested_names


@pytest.mark.parametrize("failure", ["not found", "truncated", "html", "wrong members", "offline"])
def test_load_vqa_lists_missing_files_and_can_retry_when_download_fails(mock_server, failure, monkeypatch):
    name, original_files = "v2_Annotations_Val_mscoco.zip", dict(mock_server.files)
    mock_server.files[name] = {"html": b"<html>", "wrong members": build_zip({"a.json": []})}.get(
        failure, original_files[name]
    )
    mock_server.files.pop(name if failure == "not found" else None, None)
    mock_server.truncated_names = {name} if failure == "truncated" else set()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    with pytest.raises(
        UserError, match=f"(?s)pass it as `data_dir`.*v2_mscoco_val2014_annotations.json, from .*{name}"
    ):
        load_vqa("vqa-cp-v2")
    mock_server.files, mock_server.truncated_names = original_files, set()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_vqa("vqa-cp-v2").num_rows == {"train": 4, "test": 2}


def test_validate_table_lists_archives_when_image_download_fails(mock_server):
    del mock_server.files["val2014.zip"]
    with pytest.raises(UserError, match="(?s)`image_dir`.*val2014.zip.*train2014.zip"):
        validate_table(load_vqa("vqa-cp-v2")["train"])


def test_load_vqa_raises_when_download_has_wrong_count(mock_server):
    mock_server.files["hard.json"] = b"[31, 40]"
    with pytest.raises(UserError, match="hard.json has 2 questions.*Delete"):
        load_vqa("vqa-ce")


def test_load_vqa_raises_before_download_when_disk_is_full(mock_server, monkeypatch):
    monkeypatch.setattr(downloads.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="needs 42 MB free.*HF_DEBIAS_CACHE"):
        load_vqa("vqa-rad")
    assert not mock_server.requested_names


def test_load_vqa_reads_local_vqa_vs_with_nine_subsets(write_file):
    with pytest.raises(UserError, match="(?s)manually.*Training-Ques.json.*OOD-Test-KOP-Ques.json"):
        load_vqa("vqa-vs")
    for split_name, ids in {"Training": [10], "Val": [20], "IID-Test": [30, 31, 40]}.items():
        write_file(f"data/{split_name}/{split_name}-Ques.json", build_questions(ids))
        write_file(f"data/{split_name}/{split_name}-Ans.json", build_annotations(ids))
    for subset in shortcut_sets.VQA_VS_SUBSETS:
        write_file(
            f"data/OOD-Test/{subset}/OOD-Test-{subset}-Ques.json", build_questions([30, 31] if subset == "KO" else [30])
        )
    splits = load_vqa("vqa-vs", data_dir="data")
    assert splits.num_rows == {"train": 1, "validation": 1, "test": 3}
    all_subsets, single_subset, no_subsets = get_column(splits["test"], "subsets")
    assert (len(all_subsets), single_subset, no_subsets) == (9, ["KO"], [])


LARGE_DOWNLOAD = downloads.Download("http://127.0.0.1/large.bin", megabytes=1)
LARGE_CONTENT = random.Random(0).randbytes(4 << 16)


def test_download_resumes_within_run_when_connection_drops(mock_server):
    mock_server.files["large.bin"], mock_server.response_bytes = LARGE_CONTENT, (1 << 16) + 100
    downloads.ensure_downloaded(LARGE_DOWNLOAD, Path("out"))
    assert mock_server.offsets == [0, 1 << 16, 2 << 16, 3 << 16]
    assert Path("out/large.bin").read_bytes() == LARGE_CONTENT


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_completes_in_next_run_when_retries_are_exhausted(mock_server, supports_ranges):
    mock_server.files["large.bin"], mock_server.truncated_names = LARGE_CONTENT, {"large.bin"}
    with pytest.raises(UserError, match="again to resume"):
        downloads.ensure_downloaded(LARGE_DOWNLOAD, Path("out"))
    mock_server.truncated_names, mock_server.offsets, mock_server.supports_ranges = set(), [], supports_ranges
    downloads.ensure_downloaded(LARGE_DOWNLOAD, Path("out"))
    assert mock_server.offsets == [2 << 16 if supports_ranges else 0]
    assert Path("out/large.bin").read_bytes() == LARGE_CONTENT
    assert not list(Path(".cache/downloads").iterdir())


def test_download_restarts_when_server_rejects_range(mock_server):
    mock_server.files["large.bin"], mock_server.truncated_names = LARGE_CONTENT, {"large.bin"}
    for content in (LARGE_CONTENT, b"shorter"):
        mock_server.files["large.bin"] = content
        with pytest.raises(UserError, match="failed"):
            downloads.ensure_downloaded(LARGE_DOWNLOAD, Path("out"))
    mock_server.truncated_names = set()
    downloads.ensure_downloaded(LARGE_DOWNLOAD, Path("out"))
    assert Path("out/large.bin").read_bytes() == b"shorter"


def test_download_is_not_repeated_when_extraction_failed(mock_server):
    mock_server.files["a.zip"] = build_zip({"a.json": b"[]"})
    download = downloads.Download("http://127.0.0.1/a.zip", megabytes=1)
    Path("out/a.json").mkdir(parents=True)
    with pytest.raises(UserError, match="cannot be stored"):
        downloads.ensure_downloaded(download, Path("out"))
    Path("out/a.json").rmdir()
    downloads.ensure_downloaded(download, Path("out"))
    assert (mock_server.requested_names, Path("out/a.json").read_bytes()) == (["a.zip"], b"[]")


def test_benchmark_loads_from_local_archives_when_cache_is_unwritable(mock_server, write_file):
    Path(".cache").touch()
    for name in ("v2_Questions_Val_mscoco.zip", "v2_Annotations_Val_mscoco.zip"):
        write_file(f"data/{name}", mock_server.files[name])
    assert get_question_ids(load_vqa("vqa-v2", data_dir="data")) == {"test": QUESTION_IDS["val2014"]}
    with pytest.raises(UserError, match="(?s)Set HF_DEBIAS_CACHE.*`data_dir`"):
        load_vqa("vqa-rad")
