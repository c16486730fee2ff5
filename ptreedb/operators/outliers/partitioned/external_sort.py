"""Computes every row's rank with an external distribution sort.

Blocks spill their records, and a sample of those splits the ranking into key ranges. Each is sorted separately, and its
ranks are sent to the scan ranges that contain their rows.
"""

from collections.abc import Sequence

import numpy as np

from ptreedb.operators.outliers.partitioned.executor import TaskExecutor
from ptreedb.operators.outliers.partitioned.scoring import (
    DETECTOR_PREFIX,
    Block,
    BlockScorer,
    ScoreFunction,
    ScoringConfig,
)
from ptreedb.operators.outliers.partitioned.shuffle import (
    FileSlice,
    Shuffle,
    ShuffleOutput,
    concatenate_records,
    receive_records,
    send_records,
)
from ptreedb.operators.outliers.partitioned.spill import Arrays, Spill
from ptreedb.search.knn_kernel import SEARCH_PROGRESS_LABEL
from ptreedb.search.sorting import argsort_by_keys

SPLITS_FILE = "ranges"


def rank_all_rows(
    executor: TaskExecutor,
    config: ScoringConfig,
    blocks: Sequence[Block],
    score: ScoreFunction,
    row_count: int,
    first_rowids: np.ndarray,
) -> tuple[Shuffle, Arrays]:
    """Send each scan range its rows' `rowid`, `rank`, `score` and detector columns. Also return empty records."""
    spill, budget = executor.spill, config.budget
    calls = [(config, block, score, budget.sample_size / row_count) for block in blocks]
    scored = executor.map(_spill_records, calls, SEARCH_PROGRESS_LABEL)
    sample = concatenate_records([sample for _, sample in scored])
    order, _ = argsort_by_keys(sample["keys"])
    count = max(min(-(-row_count // budget.partition_rows), len(order)), 1)
    spill.write(SPLITS_FILE, {"keys": sample["keys"][:, order[np.arange(1, count) * len(order) // count]]})

    names, outputs = [name for block_names, _ in scored for name in block_names], []
    for number, each in executor.run_tasks(
        _send_to_ranges, [(spill, name) for name in names], "Ranking", len(names)
    ):
        outputs.append(each)
        spill.remove(names[number])
    ranges, outputs = Shuffle(spill, outputs, count), []
    rank_offset, nonempty = np.cumsum(ranges.sizes) - ranges.sizes, np.flatnonzero(ranges.sizes).tolist()
    sorts = ((spill, ranges.get_slices(each), int(rank_offset[each]), first_rowids) for each in nonempty)
    for number, each in executor.run_tasks(_rank_range, sorts, "Ranking", len(nonempty)):
        outputs.append(each)
        ranges.mark_received(nonempty[number])
    empty_records = {key: array[..., :0] for key, array in sample.items()}
    return Shuffle(spill, outputs, len(first_rowids)), _rank_records(empty_records, 0)


def _spill_records(
    config: ScoringConfig, block: Block, score: ScoreFunction, fraction: float
) -> tuple[list[str], Arrays]:
    scorer, names, samples = BlockScorer(config, block), list[str](), []
    scored, ids = score(scorer)
    random = np.random.default_rng(block.number)
    for records in scorer.generate_records(scored, ids, scorer.count_rows(ids)):
        del records["block"], records["id"]
        names.append(f"records-{block.number}-{len(names)}")
        config.spill.write(names[-1], records)
        size = records["keys"].shape[1]
        sampled = random.choice(size, random.binomial(size, min(fraction, 1)), replace=False)
        samples.append({key: array[..., sampled] for key, array in records.items()})
    return names, concatenate_records(samples)


def _send_to_ranges(spill: Spill, name: str) -> ShuffleOutput:
    records, splits = spill.read(name), spill.read(SPLITS_FILE)["keys"]
    split_count = splits.shape[1]
    # The last key puts a split before the record that it was taken from.
    keys = zip(
        [*splits, np.zeros(split_count)], [*records["keys"], np.ones(records["keys"].shape[1])], strict=True
    )
    order, _ = argsort_by_keys(map(np.concatenate, keys))
    ranges = np.empty(len(order), np.int64)
    ranges[order] = np.cumsum(order < split_count)
    return send_records(spill, f"ranges-{name}", records, ranges[split_count:], split_count + 1)


def _rank_range(
    spill: Spill, slices: Sequence[FileSlice], rank_offset: int, first_rowids: np.ndarray
) -> ShuffleOutput:
    ranked = _rank_records(receive_records(spill, slices), rank_offset)
    destinations = np.searchsorted(first_rowids, ranked["rowid"], side="right") - 1
    return send_records(spill, f"ranks-{rank_offset}", ranked, destinations, len(first_rowids))


def _rank_records(records: Arrays, rank_offset: int) -> Arrays:
    keys = records["keys"]
    ranks = np.empty(keys.shape[1], np.int64)
    ranks[argsort_by_keys(keys)[0]] = np.arange(rank_offset + 1, rank_offset + 1 + len(ranks))
    detector_columns = {key: array for key, array in records.items() if key.startswith(DETECTOR_PREFIX)}
    return {"rowid": keys[-1].astype(np.uint32), "rank": ranks, "score": -keys[0], **detector_columns}
