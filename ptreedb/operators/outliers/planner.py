"""Plans `outliers`: selects the features once, estimates memory, and chooses an executor.

A query runs on the cluster if there is one that can run it. Otherwise it runs in memory if its worst case fits, and out
of core if not. A stored index is tried first, if there is one. All of them return bit-identical results.
"""

from collections.abc import Sequence
from dataclasses import replace

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import QueryError
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.indexed.selection import IndexMatch, select_index
from ptreedb.operators.outliers.memory_estimate import MemoryEstimate, estimate_memory, get_available_bytes
from ptreedb.operators.outliers.plan import ExecutorSpec, OutlierPlan, OutputSpec
from ptreedb.operators.outliers.reference import resolve_query_rows
from ptreedb.operators.outliers.training_set import TrainingSetKey
from ptreedb.operators.outliers.validation import validate_features, validate_training_rows
from ptreedb.operators.result import OperatorResult
from ptreedb.planes.vectors import is_vector_type
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.outliers.indexed.run import execute_plan as execute_with_index

IN_MEMORY = ExecutorSpec(
    "In-memory execution",
    "ptreedb.operators.outliers.in_memory",
    supports_detector=lambda detector: not detector.is_model_based,
    options=frozenset(OutlierOptions.get_options()),
    supports_text=True,
    is_out_of_core=False,
    supports_vectors=True,
)
PARTITIONED = ExecutorSpec(
    "Out-of-core execution",
    "ptreedb.operators.outliers.partitioned.run",
    supports_detector=lambda detector: detector.partitioned_scoring is not None,
    options=frozenset(
        {"method", "columns", "exclude", "scale", "top", "threshold", "where", "missing", "reference"}
        | {"k", "som", "sweep", "seed"}
    ),
    supports_text=False,
    is_out_of_core=True,
)
MODEL = ExecutorSpec(
    "A model-based method",
    "ptreedb.operators.outliers.model.run",
    supports_detector=lambda detector: detector.is_model_based,
    options=frozenset(OutlierOptions.get_options()) - {"duplicates", "metric"},
    supports_text=True,
    is_out_of_core=True,
    supports_vectors=True,
)
EXECUTORS = (IN_MEMORY, PARTITIONED, MODEL)  # in order of preference


def find_outliers(
    snapshot: Snapshot,
    options: OutlierOptions,
    workers: ThreadPool,
    columns: Sequence[str] | None = None,
    why: bool = True,
) -> OperatorResult:
    """Plan and execute a query. The result has the table's `columns`, by default all, and omits `why` if false."""
    plan, output = plan_outliers(snapshot, options, workers), OutputSpec(columns, why)
    match = find_usable_index(plan)
    return (match and execute_with_index(plan, match, output)) or plan.execute(output)


def find_usable_index(plan: OutlierPlan) -> IndexMatch | None:
    """Return the stored index to try before `plan.executor`. It supports the options of out-of-core execution."""
    if not plan.training_snapshot.indexes or plan.workers.scheduler is not None:
        return None
    return None if PARTITIONED.find_unsupported(plan.options, has_text=False) else select_index(plan)


def plan_outliers(
    snapshot: Snapshot,
    options: OutlierOptions,
    workers: ThreadPool,
    executors: Sequence[ExecutorSpec] = EXECUTORS,
    task: str | None = None,
) -> OutlierPlan:
    """Return the plan for one of `executors`. A memory error names `task`, by default the method."""
    options, notes = apply_vector_method(snapshot, options)
    options, rows, training_rows = resolve_query_rows(snapshot, options)
    training_snapshot = options.reference or snapshot
    validate_training_rows(options, training_rows.root_count)
    key = TrainingSetKey.from_options(snapshot, training_rows, options)

    def estimate_for(feature_count: int) -> MemoryEstimate:
        counts = rows.root_count, training_rows.root_count, feature_count
        return estimate_memory(task or options.method, snapshot, options, *counts)

    is_model_based = options.detector.is_model_based
    executors = [executor for executor in executors if (executor is MODEL) == is_model_based]
    has_text = not is_model_based and key.names_text_column(training_snapshot)
    obstacles = {executor: executor.find_unsupported(options, has_text) for executor in executors}
    if has_text:  # Selecting a text feature reads its column, so check the memory limit first.
        _choose_executor(obstacles, estimate_for(len(options.columns or ())), workers.memory_limit, False)
    selection = get_index_cache(training_snapshot).get_features(training_snapshot, training_rows, key)
    validate_features(snapshot, options, selection.features)
    memory = estimate_for(len(selection.features))
    if is_model_based:
        memory.require(
            workers.memory_limit, "" if options.has_limit else "With top or flagged_only, any size fits."
        )
    if any(feature.is_vector for feature in selection.features):
        obstacles = {executor: executor.find_unsupported(options, has_text, True) for executor in executors}

    is_shared = all(table.descriptor.directory for table in (snapshot, training_snapshot))
    has_cluster = workers.scheduler is not None
    executor = _choose_executor(obstacles, memory, workers.memory_limit, has_cluster and is_shared)
    on_cluster = has_cluster and is_shared and executor.is_out_of_core
    if has_cluster and not on_cluster and any(each.is_out_of_core for each in executors):
        reason = (
            _get_out_of_core_obstacle(obstacles)
            or "The cluster can read only tables in a database directory."
        )
        notes.append(f"Ran in this process. {reason}")
    return OutlierPlan(
        options=options,
        snapshot=snapshot,
        rows=rows,
        training_snapshot=training_snapshot,
        training_rows=training_rows,
        training_key=key,
        selection=selection,
        memory=memory,
        executor=executor,
        on_cluster=on_cluster,
        workers=workers,
        notes=notes,
    )


def apply_vector_method(snapshot: Snapshot, options: OutlierOptions) -> tuple[OutlierOptions, list[str]]:
    """Resolve metric='cosine' for a model-based method. Return the options, and any notes.

    The model always measures a vector column by cosine, so the metric only selects those columns. To treat numeric
    columns as one vector, the method is replaced by its `vector_method`.
    """
    method, table = options.detector.vector_method, options.reference or snapshot
    if method is None or options.metric != "cosine":
        return options, []
    columns = table.columns if options.columns is None else list(map(table.get_column, options.columns))
    excluded = set(map(fold_identifier, options.exclude + options.per))
    columns = [column for column in columns if fold_identifier(column.name) not in excluded]
    names = tuple(column.name for column in columns if is_vector_type(column.type))
    if names and (options.columns is None or len(names) == len(columns)):
        return replace(options, metric="euclidean", columns=names), []
    note = f"{options.method} ranks rows of numbers by {method} under the cosine metric, and flags no rows."
    if options.flagged_only:
        raise QueryError(f"{note} Use top or threshold instead of flagged_only.")
    options = replace(options, method=method)
    options.validate_combination()
    return options, [note]


def _choose_executor(
    obstacles: dict[ExecutorSpec, str | None],
    memory: MemoryEstimate,
    memory_limit: int,
    prefers_cluster: bool,
) -> ExecutorSpec:
    """`obstacles` maps each executor to what it does not support in the query, or to None."""
    candidates = [executor for executor, obstacle in obstacles.items() if obstacle is None]
    if not candidates:
        raise QueryError(
            " ".join([*filter(None, obstacles.values()), "Remove the option, or choose another method."])
        )
    out_of_core = [executor for executor in candidates if executor.is_out_of_core]
    if out_of_core and (prefers_cluster or memory.max_bytes > get_available_bytes(memory_limit)):
        return out_of_core[0]
    if not out_of_core:  # The result may be smaller than its worst case, so only the minimum must fit.
        memory.require(memory_limit, _get_out_of_core_obstacle(obstacles) or "")
    return candidates[0]


def _get_out_of_core_obstacle(obstacles: dict[ExecutorSpec, str | None]) -> str | None:
    reasons = [obstacle for executor, obstacle in obstacles.items() if executor.is_out_of_core]
    return reasons[0] if reasons and all(reasons) else None
