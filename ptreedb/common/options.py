"""Option declarations, shared by the Python API, SQL and the command line.

This module and those that declare options import no large library, so that `--help` stays fast.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from ptreedb.common.messages import format_argument, make_unknown_name_error
from ptreedb.errors import QueryError

Kind = Literal[
    "integer", "number", "boolean", "text", "choice", "columns", "rows", "table", "list", "mapping"
]


@dataclass(frozen=True)
class Option:
    """One named option. `columns` takes a name or a list of names, `rows` a PTree, and `table` a Snapshot."""

    name: str
    kind: Kind
    help: str
    default: Any = None
    choices: tuple[str, ...] = ()
    minimum: float = -math.inf
    exclusive_minimum: float = -math.inf
    maximum: float = math.inf
    exclusive_maximum: float = math.inf
    accepts_false: bool = False  # for `columns`: false selects none

    def check(self, value: Any) -> Any:
        """Validate `value` and return its normalized form. None selects the default."""
        if value is None:
            return self.default
        match self.kind:
            case "integer":
                self._require(
                    isinstance(value, Integral) and not isinstance(value, bool), "a whole number", value
                )
                return self._check_range(int(value))
            case "number":
                is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
                self._require(is_number and math.isfinite(value), "a finite number", value)
                return self._check_range(float(value))
            case "boolean":
                self._require(value in (True, False), "true or false", value)
                return bool(value)
            case "text":
                self._require(isinstance(value, str), "text", value)
            case "choice":
                if not isinstance(value, str) or value.lower() not in self.choices:
                    raise make_unknown_name_error(self.name, value, self.choices)
                return value.lower()
            case "columns":
                names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                if self.accepts_false and names in ([False], ["false"]):
                    return ()
                self._require(all(isinstance(name, str) for name in names), "a list of column names", value)
                return tuple(map(str, names))
        return value

    def _check_range(self, value: float) -> float:
        self._require(value >= self.minimum, f"at least {self.minimum:g}", value)
        self._require(value > self.exclusive_minimum, f"above {self.exclusive_minimum:g}", value)
        self._require(value <= self.maximum, f"at most {self.maximum:g}", value)
        self._require(value < self.exclusive_maximum, f"below {self.exclusive_maximum:g}", value)
        return value

    def _require(self, condition: bool, expectation: str, value: object) -> None:
        if not condition:
            raise QueryError(f"{self.name} must be {expectation}, not {format_argument(value)}.")


def check_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded."""
    if "\0" in os.fspath(path):
        raise QueryError(f"The path {os.fspath(path)!r} contains a NUL character. Remove it.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for a name such as "~draft.csv")


def check_options(declared: Iterable[Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the user's `values`, and return a value for every `declared` option."""
    by_name = {option.name: option for option in declared}
    for name in values:
        if name not in by_name:
            raise make_unknown_name_error("option", name, by_name)
    return {name: option.check(values.get(name)) for name, option in by_name.items()}
