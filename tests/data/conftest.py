import csv
import json
import logging
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DEBIAS_CACHE", str(tmp_path / ".cache"))
    caplog.set_level(logging.INFO, "hf_debias")


@pytest.fixture(scope="session")
def write_file():
    """Write text or bytes verbatim, and records in the format that the suffix of `name` indicates."""

    def write(name, content):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".jsonl":
            path.write_bytes("\n".join(json.dumps(record, ensure_ascii=False) for record in content).encode())
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            _write_grid(path, [list(content[0]), *([record[key] for key in content[0]] for record in content)])
        return path

    return write


def _write_grid(path, grid):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for cells in grid:
            workbook.active.append(cells)
        workbook.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(grid)


@pytest.fixture(scope="session")
def write_image():
    def write(name, red_level=0):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), (red_level, 0, 0)).save(name)
        return Path(name)

    return write
