"""Converts dataclasses to and from JSON objects whose keys do not depend on Python names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, field, fields
from typing import Any

from hf_debias.errors import UserError

_KEY = "stored_key"


def store_as(key: str, **field_options: Any) -> Any:
    """Declare a field of a saved record.

    Args:
        key: The field's key in saved files. It must never change; the field's name may.
        field_options: Those of `dataclasses.field`. A field that was added after a release needs a default.

    Returns:
        The dataclass field.
    """
    return field(metadata={_KEY: key}, **field_options)


def serialize_record(record: Any) -> dict[str, Any]:
    """Convert a dataclass whose fields were declared with `store_as`.

    Args:
        record: The instance.

    Returns:
        Its values by stored key. Nested records are not converted.
    """
    return {item.metadata[_KEY]: getattr(record, item.name) for item in fields(record)}


def deserialize_record[Record](record_class: type[Record], values: Mapping[str, Any], source: object) -> Record:
    """Build a record from the result of `serialize_record`.

    Args:
        record_class: A dataclass whose fields were declared with `store_as`.
        values: The saved object.
        source: The file that it was read from, for error messages.

    Returns:
        The instance.

    Raises:
        UserError: If a key is unknown, or a required one is missing.
    """
    fields_by_key = {item.metadata[_KEY]: item for item in fields(record_class)}  # type: ignore[arg-type]
    required_keys = [key for key, item in fields_by_key.items() if item.default is item.default_factory is MISSING]
    check_keys(values, fields_by_key, source, required_keys)
    return record_class(**{fields_by_key[key].name: value for key, value in values.items()})


def check_keys(
    values: Mapping[str, Any], valid_keys: Collection[str], source: object, required_keys: Iterable[str] = ()
) -> None:
    """Check a saved object's keys, so that no value is ignored or replaced by a default.

    Args:
        values: The saved object.
        valid_keys: The keys that this version reads.
        source: The file that it was read from, for error messages.
        required_keys: The keys that it must have.

    Raises:
        UserError: If a key is unknown, or a required one is missing.
    """
    if unknown_keys := sorted(set(values).difference(valid_keys)):
        raise UserError(
            f"{source} has the unknown key {unknown_keys[0]!r}. Upgrade hf_debias if a newer version wrote the file, "
            "or else restore the original file."
        )
    if missing_keys := sorted(set(required_keys).difference(values)):
        raise UserError(f"{source} lacks the key {missing_keys[0]!r}. Restore the original file.")
