"""The official VQA layout, also used by VQA-CP and VQA-VS: separate question and annotation files."""

from pathlib import Path

from hf_debias.data.readers.cells import parse_cell_text
from hf_debias.data.readers.rows import Rows
from hf_debias.errors import UserError


def find_annotation_file(question_path: Path) -> Path | None:
    """Find the annotation file of a question file.

    Args:
        question_path: Any data file.

    Returns:
        The matching annotation file in the same directory, or `None`.
    """
    name = question_path.name.replace("OpenEnded_", "").replace("questions.json", "annotations.json")
    annotation_path = question_path.with_name(name.replace("-Ques.json", "-Ans.json"))
    is_question_file = question_path.name.endswith(("questions.json", "-Ques.json"))
    return annotation_path if is_question_file and annotation_path.is_file() else None


def find_question_file(annotation_path: Path) -> Path | None:
    """Find the question file of an annotation file.

    Args:
        annotation_path: Any data file.

    Returns:
        The matching question file in the same directory, or `None`.
    """
    if not annotation_path.name.endswith(("annotations.json", "-Ans.json")):
        return None
    return next(
        (path for path in annotation_path.parent.glob("*.json") if find_annotation_file(path) == annotation_path), None
    )


def join_annotations(questions: Rows, annotations: Rows) -> Rows:
    """Join annotations to questions on `question_id`.

    Args:
        questions: The rows of a question file, which are modified in place.
        annotations: Exactly one row for each question id, in any order.

    Returns:
        `questions`, with the columns that only `annotations` had.
    """
    ids, annotated_ids = _read_question_ids(questions), _read_question_ids(annotations)
    row_index_by_id = {question_id: row_index for row_index, question_id in enumerate(annotated_ids)}
    if len(row_index_by_id) < len(annotated_ids):
        row_index = next(
            row_index
            for row_index, question_id in enumerate(annotated_ids)
            if row_index_by_id[question_id] != row_index
        )
        location = annotations.get_location(row_index)
        raise UserError(f"{location}: question {annotated_ids[row_index]} is annotated twice. Keep one.")
    if unmatched_ids := sorted(row_index_by_id.keys() ^ set(ids)):
        raise UserError(
            f"{questions.source} and {annotations.source} do not match: {len(unmatched_ids):,} question ids "
            f"are in only one of them, such as {unmatched_ids[0]}. Use the two files of one release and split."
        )
    aligned_annotations = annotations.select_rows(map(row_index_by_id.__getitem__, ids))
    questions.columns.update(
        {key: cells for key, cells in aligned_annotations.columns.items() if not questions.find_header(key)}
    )
    return questions


def _read_question_ids(rows: Rows) -> list[str]:
    header = rows.find_header("question_id")
    if header is None:
        raise UserError(
            f"{rows.source} has no `question_id`, which is required to join questions to their annotations."
        )
    return rows.parse_column(header, parse_cell_text)
