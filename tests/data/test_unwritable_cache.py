"""Commands run uncached when the cache is read-only or full."""

import errno
import os
from pathlib import Path

import datasets
import pytest

from hf_debias.cli import main
from hf_debias.data import files, get_column, load_vqa
from hf_debias.data.loading import local_files, table_cache
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError


@pytest.fixture(params=["not a directory", "full"])
def unwritable_cache(request, tmp_path, monkeypatch):
    """Simulate an unwritable cache without file permissions, which do not apply to root."""
    monkeypatch.setattr(table_cache, "MIN_BYTES_TO_CACHE", 0)
    monkeypatch.setattr(files, "MIN_FILES_TO_CACHE", 1)
    cache_directory, replace = Path(os.environ["HF_DEBIAS_CACHE"]), Path.replace

    def replace_outside_cache(source, target):
        if Path(target).is_relative_to(cache_directory):
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    if request.param == "full":
        monkeypatch.setattr(Path, "replace", replace_outside_cache)
    else:
        cache_directory.touch()


def test_audit_succeeds_with_one_warning_when_cache_is_unwritable(
    unwritable_cache, write_file, write_image, capsys, caplog
):
    rows = [{"image": str(write_image(f"{index}.bmp", index)), "question": "Q", "answer": "yes"} for index in range(12)]
    main(["audit", "--dataset", str(write_file("q.csv", rows))])
    assert "a blind guesser scores 100.0" in " ".join(capsys.readouterr().out.split())
    assert len(validate_table(load_vqa("q.csv")["train"])) == 12
    assert caplog.text.count("cannot be written") == 1


def test_validate_table_reports_issues_when_cache_is_unwritable(unwritable_cache, write_file):
    table = load_vqa(
        write_file("q.csv", [{"image": f"{index}.png", "question": "Q", "answer": "A"} for index in range(30)])
    )
    with pytest.raises(UserError, match=r"(?s)Missing image: 30.*and 5 more$"):
        validate_table(table["train"])


def test_split_copies_embedded_images_when_cache_is_unwritable(unwritable_cache, write_image):
    images = [write_image("a.png", red_level).read_bytes() for red_level in range(10)]
    rows = [{"image": {"bytes": image, "path": None}, "question": "Q", "answer": "A"} for image in images]
    datasets.Dataset.from_list(rows).to_parquet("q.parquet")
    main(["split", "--dataset", "q.parquet", "--output_dir", "out"])
    saved_rows = [row for table in load_vqa("out").values() for row in table]
    assert len(saved_rows) == 10
    for row in saved_rows:
        assert Path(row["image"]) == Path("out/images", row["image_id"]).absolute()
        assert Path(row["image"]).read_bytes() == images[row["question_id"]]


def test_load_vqa_reuses_cached_table_when_lock_cannot_be_created(write_file, monkeypatch):
    monkeypatch.setattr(table_cache, "MIN_BYTES_TO_CACHE", 0)
    load_vqa(write_file("q.csv", [{"question": "Q"}]))
    (directory,) = Path(".cache/tables").iterdir()
    (directory / "lock").unlink(missing_ok=True)
    (directory / "lock").mkdir()
    monkeypatch.delattr(local_files, "read_csv")
    assert get_column(load_vqa("q.csv")["train"], "question") == ["Q"]
