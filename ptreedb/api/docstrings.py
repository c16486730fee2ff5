"""Generate the parameter sections of docstrings from option declarations."""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from ptreedb.common.options import Option

TYPE_NAMES = {
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "text": "str",
    "columns": "list of str",
    "rows": "PTree",
    "table": "Table, table name, PTree or source",
    "mapping": "dict",
}


def document_options[Function: Callable[..., Any]](
    options: Iterable[Option],
) -> Callable[[Function], Function]:
    """Return a decorator that replaces `{options}` in a docstring with one entry per option."""

    def decorate(function: Function) -> Function:
        function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace(
            "{options}", "\n".join(map(_format_entry, options))
        )
        return function

    return decorate


def _format_entry(option: Option) -> str:
    kind = (
        f"{{{', '.join(map(repr, option.choices))}}}"
        if option.choices
        else TYPE_NAMES.get(option.kind, option.kind)
    )
    default = "optional" if option.default in (None, ()) else f"default={option.default!r}"
    description = textwrap.indent(textwrap.fill(option.help, 100), "    ")
    return f"{option.name} : {kind}, {default}\n{description}"
