"""The evidence for type inference that comes from outside a column's cells."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import pyarrow as pa

from ptreedb.errors import LoadError
from ptreedb.ingest.inference.temporal import ORDERS, compile_date_format


@dataclass(frozen=True)
class ColumnFormat:
    """How a load read a column. The table stores it, so that an append reads the same text as the same value.

    A field is None if the load had no evidence for it. `field_separator` is that of the file that determined
    `decimal_separator`, or '' for a format with native numbers. `negative_side` is DR or CR.
    """

    decimal_separator: str | None = None
    field_separator: str | None = None
    unit: str | None = None
    negative_side: str | None = None
    is_zero_padded: bool | None = None
    date_order: str | None = None
    date_format: str | None = None
    first_year: int | None = None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Ignore invalid entries, because the metadata of any Parquet file can supply `settings`."""
        validators = {
            "decimal_separator": lambda value: value in (".", ","),
            "field_separator": lambda value: isinstance(value, str),
            "unit": lambda value: isinstance(value, str),
            "negative_side": lambda value: value in ("DR", "CR"),
            "is_zero_padded": lambda value: value is True,
            "date_order": lambda value: value in ORDERS,
            "date_format": _is_date_format,
            "first_year": lambda value: type(value) is int and 1900 <= value < 2000,
        }
        return cls(
            **{key: settings[key] for key, is_valid in validators.items() if is_valid(settings.get(key))}
        )

    def to_settings(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class ColumnHints:
    """What the options and the append target determine about column `name`.

    `required_type` is mandatory, and `is_overridden` is true if it comes from the option `types`.
    `stored_type` and `stored_format` are those of the column in the append target.
    """

    name: str
    required_type: pa.DataType | None = None
    is_overridden: bool = False
    stored_type: pa.DataType | None = None
    stored_format: ColumnFormat = field(default_factory=ColumnFormat)
    has_stored_rows: bool = False


@dataclass(frozen=True)
class FileHints:
    """What the source's format and the option `decimal` determine about all columns.

    `field_separator` is '' if the format has native numbers. `has_quoted_numbers` is true if a cell such as 1.234
    is quoted or is a text cell.
    """

    field_separator: str
    has_quoted_numbers: bool
    decimal_separator: str | None


def _is_date_format(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(compile_date_format(value))
    except LoadError:
        return False
