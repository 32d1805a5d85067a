"""The conventions of VQA-RAD's original files."""

from dataclasses import replace

from hf_debias.data.readers.cells import parse_cell_text
from hf_debias.data.readers.rows import Rows

FILE_NAME = "VQA_RAD Dataset Public.json"
IMAGE_DIRECTORY_NAME = "VQA_RAD Image Folder"

_JSON_NAMES_OF_WORKBOOK_COLUMNS = {
    "QID_unique": "qid",
    "QID_para": "phrase_type",
    "IMAGEID": "image_name",
    "Q_TYPE": "question_type",
    "A_TYPE": "answer_type",
}


def apply_vqa_rad_conventions(rows: Rows, derive_splits: bool) -> Rows:
    """Rename the columns of the VQA-RAD workbook to the names in its JSON file, and derive the split labels.

    Args:
        rows: The raw rows of any source.
        derive_splits: Whether to derive a missing `split` column from `phrase_type`.

    Returns:
        The converted rows. Rows without VQA-RAD's columns are unchanged.
    """
    columns = dict(rows.columns)
    if _JSON_NAMES_OF_WORKBOOK_COLUMNS.keys() <= columns.keys():
        columns["IMAGEID"] = [url.rpartition("/")[2] for url in rows.parse_column("IMAGEID", parse_cell_text)]
        columns = {_JSON_NAMES_OF_WORKBOOK_COLUMNS.get(header, header): cells for header, cells in columns.items()}
    rows = replace(rows, columns=columns)
    if derive_splits and (header := rows.find_header("phrase_type")) and not rows.find_header("split"):
        phrase_types = rows.parse_column(header, parse_cell_text)
        columns["split"] = [
            "test" if phrase_type.lower().startswith("test") else "train" for phrase_type in phrase_types
        ]
    return rows
