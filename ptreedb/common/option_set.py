"""Frozen dataclasses whose fields are options, so that one field declares an option and gives typed access to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Self

from ptreedb.common.options import Kind, Option, check_options


@dataclass(frozen=True, kw_only=True)
class OptionSet:
    """The base class. Each field of a subclass is created by `declare_option` or `reuse_option`."""

    @classmethod
    @cache
    def get_options(cls) -> dict[str, Option]:
        """Return each field's declaration, by name."""
        return {each.name: replace(each.metadata["option"], name=each.name) for each in fields(cls)}

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate a user's `arguments`, in which None selects the default."""
        return cls(**check_options(cls.get_options().values(), arguments))


def declare_option(
    kind: Kind, description: str, default: Any = None, *, affects_index: bool = True, **constraints: Any
) -> Any:
    """Return the field for a new option. `constraints` are the choices and bounds of `Option`."""
    option = Option("", kind, description, default, **constraints)
    return field(default=default, metadata={"option": option, "affects_index": affects_index})


def reuse_option(option: Option, **changes: Any) -> Any:
    """Return a field for an option that is declared in another set."""
    option = replace(option, **changes)
    return field(default=option.default, metadata={"option": option})
