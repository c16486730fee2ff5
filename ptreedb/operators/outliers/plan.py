"""The contract between the planner and the executors of `outliers`."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from ptreedb.common.messages import format_list
from ptreedb.detectors.registry import DETECTORS, DetectorSpec
from ptreedb.features.feature import FeatureSpec
from ptreedb.features.selection import FeatureSelection
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.memory_estimate import MemoryEstimate
from ptreedb.operators.outliers.training_set import TrainingSetKey
from ptreedb.operators.result import OperatorResult
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot


class OutputSpec(NamedTuple):
    """What the caller reads from the result. The rest is not computed."""

    columns: Sequence[str] | None = None  # of the table; None for all
    includes_why: bool = True


@dataclass(frozen=True)
class ExecutorSpec:
    """What an executor supports. The planner gives it no other query."""

    description: str
    module: str
    """Defines `execute_plan(plan: OutlierPlan, output: OutputSpec) -> OperatorResult`. It is imported on first use."""
    supports_detector: Callable[[DetectorSpec], bool]
    options: frozenset[str]
    """The options that may differ from their defaults."""
    supports_text: bool
    is_out_of_core: bool
    """Whether it keeps to the memory limit for a table of any size, and can run on a cluster."""
    supports_vectors: bool = False

    @property
    def methods(self) -> list[str]:
        return [name for name, detector in DETECTORS.items() if self.supports_detector(detector)]

    def find_unsupported(
        self, options: OutlierOptions, has_text: bool, has_vectors: bool = False
    ) -> str | None:
        """Return a sentence that names what this executor does not support in a query, or None."""
        if not self.supports_detector(options.detector):
            return f"{self.description} supports only the methods {format_list(self.methods)}."
        for field in fields(options):
            if field.name not in self.options and (value := getattr(options, field.name)) != field.default:
                shown = list(value) if isinstance(value, tuple) else value
                return f"{self.description} does not support {field.name}={shown!r}."
        if has_text and not self.supports_text:
            return f"{self.description} does not support text columns."
        if has_vectors and not self.supports_vectors:
            return f"{self.description} does not support vector columns."
        return None


@dataclass(frozen=True)
class OutlierPlan:
    """`rows` of `snapshot` are scored against `training_rows` of `training_snapshot`, which may be the same."""

    options: OutlierOptions
    snapshot: Snapshot
    rows: PTree
    training_snapshot: Snapshot
    training_rows: PTree
    training_key: TrainingSetKey
    selection: FeatureSelection
    memory: MemoryEstimate  # for in-memory execution
    executor: ExecutorSpec
    on_cluster: bool
    workers: ThreadPool
    notes: Sequence[str] = ()
    tests_whole_batch: bool = True
    """If false, a row's result against a reference does not depend on the other scored rows, except for its flag."""

    @property
    def features(self) -> list[FeatureSpec]:
        return self.selection.features

    def execute(self, output: OutputSpec) -> OperatorResult:
        result: OperatorResult = importlib.import_module(self.executor.module).execute_plan(self, output)
        return replace(result, notes=[*result.notes, *self.notes])
