"""Expand paths and glob patterns to files, and detect each file's format from its content, not its extension."""

import bz2
import glob
import gzip
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from ptreedb.common.messages import format_count, format_list, make_unknown_name_error
from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.descriptors import find_descriptor, read_bytes
from ptreedb.ingest.files.datasets import check_no_transaction_log, is_auxiliary, suggest_pattern

STANDARD_INPUT = "-"
SIGNATURE_BYTES = 1024
COPY_BYTES = 1 << 20
COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, "zstd"),
}
SIGNATURES = {
    "parquet": rb"PAR1[\0-\x08\x15]",
    "arrow": rb"ARROW1\0|\xff\xff\xff\xff(?s:...)\0",  # The IPC file format, or the IPC stream format.
    "sqlite": rb"SQLite format 3\0",
    "duckdb": rb"(?s:.{8})DUCK(?s:..)\0",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}
# Formats that are recognized only to be refused by name, each with a way to convert it.
UNSUPPORTED_SIGNATURES = {
    rb"<stata_dta>|[\x66-\x73][\0-\x02]\x01\0": ("a Stata file", "pandas.read_stata"),
    rb"\$FL[23]@\(#\)": ("an SPSS file", "pandas.read_spss"),
    rb"(?s:.{0,120})ASCII SPSS PORT FILE": ("an SPSS portable file", "pyreadstat.read_por"),
    rb"\0{12}\xc2\xea\x81[\x60\x63]": ("a SAS file", "pandas.read_sas"),
    rb"HEADER RECORD\*{7}LIB": ("a SAS transport file", "pandas.read_sas"),
    rb"RD[XAB][23]\n|X\n\0\0\0[\2\3]": ("an R data file", "pyreadr.read_r"),
    rb"\x89HDF\r\n": ("an HDF5 file", "pandas.read_hdf"),
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB file", "scipy.io.loadmat"),
    rb"\x93NUMPY": ("a NumPy file", "numpy.load"),
}
# Matched against the start of the text, in lowercase and without whitespace.
DOCUMENT_SIGNATURES = {
    rb"(?s)(<\?xml.*?\?>|<!--.*?-->)*+"
    rb"<(!doctypehtml|html|head>|meta[a-z]|body|table[a-z>]|style|div[a-z>])": "an HTML page",
    rb"mime-version:": "an HTML page in an MHTML archive",
    rb"<\?xml|<!doctype": "an XML document",
    rb"%pdf-": "a PDF document",
}
HIVE_NULLS = {"__HIVE_DEFAULT_PARTITION__", "NULL"}
WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}


@dataclass(frozen=True)
class SourceFile:
    """A seekable, uncompressed file. `name` appears in messages, and `location_suffix` follows a line number.

    `partition` has the columns that a Hive-style dataset encodes in directory names, such as `year=2024`.
    """

    path: Path
    name: str
    location_suffix: str
    format: str
    partition: dict[str, str | None]


def find_files(paths: Sequence[str | os.PathLike[str]], context: LoadContext) -> list[SourceFile]:
    """Return the files that `paths` name or match. Pipes and compressed files are copied to temporary files."""
    patterns = [os.fspath(path) for path in paths]
    matches = [(name, pattern) for pattern in patterns for name in _expand_pattern(pattern)]
    is_one_file = len(paths) == 1 and matches[0][0] == os.path.expanduser(paths[0])  # noqa: PTH111
    names = [matches[0][0]] if is_one_file else _select_data_files(matches, context)
    files = []
    for name in names:
        path = _make_seekable(name, context)
        display_name = "Standard input" if name == STANDARD_INPUT else name
        path = _decompress(path, display_name, context)
        partition = {} if is_one_file else _parse_partition(name)
        suffix = f" of {display_name}" if len(names) > 1 else ""
        files.append(SourceFile(path, display_name, suffix, _detect_format(path, display_name), partition))
    if not is_one_file:
        check_no_transaction_log(file.path for file in files if file.format == "parquet")
    return files


def _select_data_files(matches: list[tuple[str, str]], context: LoadContext) -> list[str]:
    """Return the names in `matches`, pairs of a name and its pattern, that are not a dataset's auxiliary files."""
    names: list[str] = []
    skipped: list[str] = []
    for name, pattern in matches:
        (skipped if is_auxiliary(name, os.path.expanduser(pattern)) else names).append(name)  # noqa: PTH111
    if skipped:
        message = (
            f"Skipped {format_count(len(skipped), 'file')} whose name or directory starts with '_': "
            f"{format_list(skipped, 3)}. To load such a file, name it alone or write the '_' in a pattern."
        )
        if not names:
            raise LoadError(message)
        context.notes.append(message)
    return names


def _parse_partition(name: str) -> dict[str, str | None]:
    pairs = (unquote(directory).partition("=") for directory in Path(name).parent.parts)
    return {key: None if value in HIVE_NULLS else value for key, equals, value in pairs if key and equals}


def _expand_pattern(pattern: str) -> list[str]:
    name = os.path.expanduser(pattern)  # noqa: PTH111 (Path would normalize the name.)
    if pattern == STANDARD_INPUT or os.path.exists(name):  # noqa: PTH110 (Path raises for an impossible name.)
        return [name]
    if matches := sorted({match for match in glob.glob(name, recursive=True) if Path(match).is_file()}):  # noqa: PTH207
        return matches
    pattern = redact_passwords(pattern)  # It may be a mistyped URL.
    if glob.escape(name) != name:
        raise LoadError(f"No file matches {pattern!r}. Check the pattern and the directory.")
    siblings = map(str, Path(name).parent.glob("*"))
    hint = str(make_unknown_name_error("file", pattern, siblings)).partition(". Did you mean ")[2]
    raise LoadError(
        f"There is no file {pattern!r}. {f'Did you mean {hint}' if hint else 'Check its name and directory.'}"
    )


def _make_seekable(name: str, context: LoadContext) -> Path:
    path = Path(name)
    if name == STANDARD_INPUT:
        return _copy_to_temporary_file(sys.stdin.buffer, context)
    if path.is_dir():
        pattern = suggest_pattern(path)
        raise LoadError(f"{name} is a directory. Name a file in it, or a pattern such as '{pattern}'.")
    return (
        path
        if path.is_file()
        else _copy_to_temporary_file(context.resources.enter_context(path.open("rb")), context)
    )


def _decompress(path: Path, name: str, context: LoadContext) -> Path:
    prefix = _read_signature(path)
    try:
        for signature, open_compressed in COMPRESSIONS.items():
            if re.match(signature, prefix):
                with open_compressed(path) as stream:
                    return _copy_to_temporary_file(stream, context)
        if prefix.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.namelist() if not re.match("__MACOSX/|.*/$", member)]
                if len(members) == 1:
                    return _copy_to_temporary_file(archive.open(members[0]), context)
                if WORKBOOK_MEMBERS.isdisjoint(members):
                    raise LoadError(
                        f"{name} contains several files: {format_list(members)}. Extract it first."
                    )
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise LoadError(f"{name} cannot be decompressed, and may be corrupt or truncated: {error}.") from None
    return path


def _copy_to_temporary_file(stream: IO[bytes], context: LoadContext) -> Path:
    path = context.make_temporary_path()
    with path.open("wb") as copy:
        while chunk := stream.read(COPY_BYTES):
            copy.write(chunk)
            context.progress.update(f"Read {copy.tell() >> 20:,} MB")
    return path


def _detect_format(path: Path, name: str) -> str:
    prefix = _read_signature(path)
    # An empty file may be a new database that is locked for its first commit.
    if not prefix and find_descriptor(path) is not None:
        raise LoadError(f"{name} is empty, and is open in this process. Commit or flush it first.")
    for format_, signature in SIGNATURES.items():
        if re.match(signature, prefix):
            return format_
    for signature, (description, function) in UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, prefix):
            raise LoadError(
                f"{name} is {description}, which is not a supported format. "
                f"Read it with {function} and load the result, or export it as CSV."
            )
    text = prefix.translate(None, b"\0 \t\r\n\xef\xbb\xbf\xfe\xff")  # The same in UTF-8 and UTF-16.
    for signature, description in DOCUMENT_SIGNATURES.items():
        if re.match(signature, text.lower()):
            raise LoadError(
                f"{name} is {description}, which is not a supported format. "
                "If it contains a table, open it in a spreadsheet program and save it as CSV or .xlsx."
            )
    is_named_json = re.search(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst|zip))?$", name, re.IGNORECASE)
    return "json" if is_named_json or text.startswith((b'{"', b"[{")) else "delimited"


def _read_signature(path: Path) -> bytes:
    return read_bytes(path, SIGNATURE_BYTES)
