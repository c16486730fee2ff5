"""Detect the text encoding of a file, and open it as text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

lazy import chardet

from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.files.discovery import SourceFile

MAX_DETECTION_BYTES = 1 << 24
UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WINDOWS_ENCODINGS = (*(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030")
# Below this confidence chardet's ranking is noise: it reports Big5 for a French header over rows of digits.
MIN_CONFIDENCE = 0.03
NO_MATCH_ENCODING = "cp1252"


@contextmanager
def open_text(file: SourceFile, context: LoadContext, newline: str | None = None) -> Iterator[TextIO]:
    """Open the file as text. `newline` is as for `open`."""
    encoding = context.options["encoding"] or _detect_encoding(file)
    if encoding not in (context.options["encoding"], *UNICODE_ENCODINGS):
        context.notes.append(
            f"Read {file.name} as {encoding}. If characters look wrong, set the option encoding."
        )
    try:
        with file.path.open(encoding=encoding, newline=newline) as text:
            yield text
    except UnicodeError:
        raise LoadError(
            f"{file.name} is not valid {encoding} text. Set its encoding, such as encoding='latin-1'."
        ) from None


def _detect_encoding(file: SourceFile) -> str:
    with file.path.open("rb") as stream:
        detection = chardet.detect(
            stream.read(MAX_DETECTION_BYTES + 1),  # The extra byte tells chardet that the input is truncated.
            max_bytes=MAX_DETECTION_BYTES,
            include_encodings=("ascii", *UNICODE_ENCODINGS, *WINDOWS_ENCODINGS),
            compat_names=False,
            no_match_encoding=None,
        )
    if encoding := detection["encoding"]:
        if detection["confidence"] < MIN_CONFIDENCE:
            return NO_MATCH_ENCODING
        return "utf-8" if encoding == "ascii" else encoding
    raise LoadError(
        f"{file.name} is not text, Parquet, a workbook or a database. Save it as CSV, or set its encoding."
    )
