"""The options of a load, declared once for Python, SQL's `source()` and the command line."""

from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

from ptreedb.common.options import Option


class CountOption(Option):
    """An integer option that also accepts True as 1 and False as 0."""

    def check(self, value: Any) -> Any:
        return super().check(int(value) if isinstance(value, bool) else value)


class NameOption(Option):
    """A text option that also accepts a number, which is converted to a string."""

    def check(self, value: Any) -> Any:
        return super().check(str(value) if isinstance(value, Number) else value)


class EncodingOption(Option):
    """The name of a text encoding."""

    def check(self, value: Any) -> Any:
        try:
            "".encode(super().check(value) or "utf-8")
        except LookupError:
            self._require(False, "one such as utf-8, cp1252 or shift_jis", value)
        return value


class ListOption(NameOption):
    """A list of strings or numbers. A scalar is a list of one item."""

    def check(self, value: Any) -> Any:
        if value is None:
            return ()
        values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return tuple(NameOption.check(self, item) for item in values if item is not None)


class MappingOption(Option):
    """A mapping from strings to strings."""

    def check(self, value: Any) -> Any:
        value = {} if value is None else value
        is_valid = isinstance(value, Mapping) and all(
            isinstance(item, str) for pair in value.items() for item in pair
        )
        self._require(is_valid, "a mapping from names to strings, such as {'zip': 'VARCHAR'}", value)
        return dict(value)


LOAD_OPTIONS = (
    Option("table", "text", "The table or view to read from a database."),
    Option("query", "text", "A SELECT to run on a database, in its own dialect."),
    NameOption("sheet", "text", "A workbook's sheet, by name or by number from 1."),
    Option("json_path", "text", "The array to read from a JSON file, such as $.data.orders."),
    Option("separator", "text", "The character between fields; 'tab' and 'space' name those."),
    Option("quote", "choice", "The character that encloses a quoted field.", choices=('"', "'", "none")),
    EncodingOption("encoding", "text", "The file's encoding, such as cp1252."),
    Option("table_number", "integer", "Which table of a sheet or text file to read, from 1.", minimum=1),
    Option("skip", "integer", "Lines to skip above the table.", minimum=0),
    CountOption("header", "integer", "The number of header rows; 0 for no header.", minimum=0, maximum=50),
    Option("skip_footer", "integer", "Rows to skip below the table; 0 keeps all.", minimum=0, maximum=1000),
    Option("decimal", "choice", "The decimal separator.", choices=(".", ",")),
    Option("date_format", "text", "The strptime format of dates, such as %d/%m/%Y."),
    ListOption("nulls", "list", "Additional null markers, such as -200."),
    MappingOption("types", "mapping", "SQL types for some columns, such as zip=VARCHAR."),
)

MODE = Option(
    "mode", "choice", "What to do about a table of that name.", "create", ("create", "append", "replace")
)
