"""The options for reading a source."""

from dataclasses import dataclass, field
from pathlib import Path

from hf_debias.data.readers.columns import ColumnNames


@dataclass(frozen=True)
class ReadOptions:
    """The validated arguments of `load_vqa`.

    Attributes:
        data_dir: The absolute directory with local benchmark files.
        image_dir: The absolute base directory of image paths.
        columns: The source's column names.
        independent_turns: Whether each turn of a conversation is a separate question.
        encoding: The encoding of text files, or `None` for UTF-8.
        sheet: The worksheet to read.
        config_name: The configuration of a Hub dataset.
    """

    data_dir: Path | None = None
    image_dir: Path | None = None
    columns: ColumnNames = field(default_factory=ColumnNames)
    independent_turns: bool = False
    encoding: str | None = None
    sheet: str | None = None
    config_name: str | None = None
