"""Question tables: loading, validation, splitting, images and answer priors. Independent of any model."""

from hf_debias.data.loading.conversion import convert_to_table
from hf_debias.data.loading.dispatch import load_vqa
from hf_debias.data.readers.columns import ColumnNames
from hf_debias.data.schema import get_column

__all__ = ["ColumnNames", "convert_to_table", "get_column", "load_vqa"]
