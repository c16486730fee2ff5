"""Top-level functions that query a file, frame or server table without storing it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ptreedb.api.database import Database, resolve_stored_source
from ptreedb.api.docstrings import document_options
from ptreedb.api.result import Result
from ptreedb.api.sources import (
    is_same_source,
    load_into_memory,
    open_reference,
    prefix_reference_notes,
    select_shared_options,
)
from ptreedb.api.table import Table
from ptreedb.common.options import Option, check_options
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.operators.options import EVALUATE_OPTIONS, OUTLIERS_OPTIONS, OutlierOptions
from ptreedb.ptree import PTree
from ptreedb.runtime.settings import SETTINGS_OPTIONS, create_thread_pool
from ptreedb.runtime.threads import ThreadPool


@document_options((*OUTLIERS_OPTIONS, *LOAD_OPTIONS, *SETTINGS_OPTIONS))
def outliers(source: Any, method: str | None = None, **options: Any) -> Result:
    """Score the rows of a file, database table or frame by how outlying they are. Nothing is stored.

    Parameters
    ----------
    source : path, list of paths, URL, frame or array
        Whatever `Database.load` takes, or a ptreedb database directory with `table`.
    {options}

    Returns
    -------
    Result
        As from `Table.outliers`. Its `notes` start with those of the load.

    Examples
    --------
    >>> import ptreedb
    >>> ptreedb.outliers({"x": [0, 1, 3, 7, 50]}, k=2, top=1).arrow()["x"].to_pylist()
    [50]
    """
    options["method"] = method
    OutlierOptions.parse(_select_options(OUTLIERS_OPTIONS, options))
    result = _run_on_source(Table.outliers, OUTLIERS_OPTIONS, source, options)
    if (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.DataFrame | pandas.Series):
        result.source_index = source.index
    return result


@document_options((*EVALUATE_OPTIONS, *LOAD_OPTIONS, *SETTINGS_OPTIONS))
def evaluate(source: Any, label: str | None = None, **options: Any) -> Result:
    """Compare methods on a file, database table or frame whose true outliers are known. Nothing is stored.

    Parameters
    ----------
    source : path, list of paths, URL, frame or array
        As for `ptreedb.outliers`.
    {options}

    Returns
    -------
    Result
        As from `Table.evaluate`.
    """
    return _run_on_source(Table.evaluate, EVALUATE_OPTIONS, source, options | {"label": label})


def _run_on_source(
    method: Callable[..., Result], declared: Sequence[Option], source: Any, options: dict[str, Any]
) -> Result:
    """Call the Table `method` on `source`. Options are validated first, because loading can be slow."""
    checked = check_options((*declared, *LOAD_OPTIONS, *SETTINGS_OPTIONS), options)
    workers, required_columns = create_thread_pool(options), checked["columns"] or ()
    method_options, load_options = _select_options(declared, options), _select_options(LOAD_OPTIONS, options)
    table, is_stored = _open_snapshot(source, load_options, workers, required_columns)
    notes = table.notes
    reference = method_options.get("reference")
    if not (is_stored or isinstance(reference, PTree | Table | Database | None)):
        reference_options = select_shared_options(source, reference, load_options)
        if (name := method_options.pop("reference_table", None)) is not None:
            reference_options["table"] = name
        if is_same_source(source, reference) and name in (None, load_options.get("table")):
            method_options["reference"] = table
        else:
            loaded = open_reference(reference, reference_options, workers, required_columns)
            method_options["reference"] = Table(*loaded)
            notes += prefix_reference_notes(loaded.notes)
    result = method(table, **method_options)
    result.notes[:0] = notes
    return result


def _select_options(declared: Sequence[Option], options: Mapping[str, Any]) -> dict[str, Any]:
    return {option.name: options[option.name] for option in declared if option.name in options}


def _open_snapshot(
    source: Any, options: Mapping[str, Any], workers: ThreadPool, required_columns: Sequence[str]
) -> tuple[Table, bool]:
    """Return a snapshot of `source` as a Table, and whether it was already stored."""
    source, options = resolve_stored_source(source, options, workers)
    if isinstance(source, Table) and not options:
        return source.snapshot(), True
    return Table(*load_into_memory(source, options, workers, required_columns)), False
