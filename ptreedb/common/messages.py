"""Text helpers for error messages and notes. The command line imports this at startup, so keep imports light."""

import difflib
import re
from collections.abc import Iterable

from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import Error, QueryError

ELLIPSIS = "…"
MAX_LISTED_NAMES = 12
MAX_ARGUMENT_LENGTH = 60

# C0 and C1 controls, line separators, bidirectional formatting characters and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret with backslash escapes."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` characters, ending with an ellipsis if it was longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + ELLIPSIS


def format_argument(value: object) -> str:
    """Return a short, one-line `repr(value)`. It is redacted first, because a truncated URL is not recognized."""
    return truncate_text(redact_passwords(" ".join(repr(value).split())), MAX_ARGUMENT_LENGTH)


def format_count(count: int, noun: str) -> str:
    """Format `count` with a singular or plural `noun`: `1 row`, `2 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join `names` with commas, summarizing any beyond `max_count`."""
    names = list(names)
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> QueryError:
    """Build the error for an unknown `name`. It suggests the closest match, or else lists `known`."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if matches := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        remedy = f"Did you mean {by_folded[matches[0]]!r}?"
    elif names:
        remedy = f"Choose from {format_list(map(repr, names))}."
    else:
        remedy = f"There is no {kind} yet."
    return QueryError(f"Unknown {kind} {name!r}. {remedy}")


def make_missing_extra_error(package: str, extra: str) -> Error:
    """Build the error for an optional package that is not installed."""
    return Error(
        f"This needs {package}. Install it with: pip install {package} (the extra '{extra}' has it)."
    )
