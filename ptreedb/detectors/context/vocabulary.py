"""What the reference's exact counts say about a text value, without the rest of its row.

There are three statistics: the value is rare; it is a variant spelling of a far more frequent value; or its
character pattern is rare. Each is computed once for each dictionary entry.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.detectors.context.sampling import find_keys
from ptreedb.detectors.context.schema import Column, Kind
from ptreedb.detectors.context.text import TextScan, match_spellings, scan_text

RARITY, SPELLING, PATTERN = range(3)
MIN_SPELLING_RATIO = 5  # How many times as frequent as its misspelling a value is.
MAX_SPELLING_TARGETS = 256
MAX_SPELLING_COMPARISONS = 1 << 24
MIN_PATTERN_VALUES = 20  # With fewer distinct values, a rare pattern says no more than a rare value.
PATTERN_PRIOR = 0.1  # In rows. It grows with the number of patterns, because varied text has no format.
SHARPENING, FULL_SHARPENING_ROWS, MAX_VIOLATIONS = 0.4, 1000, 15
MAX_SMALL_VOCABULARY = 500
VARIANT_PRIOR = 0.01
CODE_FRACTION = 0.5  # If this fraction of valid values are variants of each other, a variant is no evidence.


class Frequencies:
    """The tail probability of a count: the fraction of rows whose value is at most that frequent."""

    def __init__(self, counts: np.ndarray, prior: float) -> None:
        self.counts, self.prior = np.sort(counts), prior
        self.totals = np.concatenate([[0], self.counts.cumsum()])

    def compute_odds(self, counts: np.ndarray, own_count: int) -> np.ndarray:
        """`own_count` is 1 if `counts` include the row being scored, else 0."""
        totals = self.totals[self.counts.searchsorted(counts + 1 - own_count, "right")]
        return (self.totals[-1] - own_count + self.prior) / (np.maximum(totals - own_count, 0) + self.prior)


def sharpen_odds(odds: np.ndarray, row_count: int) -> np.ndarray:
    """Raise the odds of a violation that only a few of `row_count` rows have.

    A frequency cannot be much below 1 / row_count, but a rule that holds in all other rows is more likely a
    constraint than a coincidence. This is a prior belief about NULLs and formats, and not an estimate.
    """
    strength = SHARPENING * min(row_count / FULL_SHARPENING_ROWS, 1)
    return odds ** (1 + strength * np.maximum(1 - row_count / odds / MAX_VIOLATIONS, 0))


class TextEntries(NamedTuple):
    """Arrays over the entries of `dictionary`, with one more element at the end for NULL."""

    dictionary: pa.Array
    codes: np.ndarray  # int32
    counts: np.ndarray  # int64: occurrences in the reference
    spellings: np.ndarray  # int64: the entry of the reference's dictionary that is the likely spelling, or -1
    odds: np.ndarray  # float64[3, ·], indexed by RARITY, SPELLING and PATTERN


class Vocabulary:
    """The values of one text column. Those in the sample have codes from 2, and the others share code 1."""

    def __init__(self, column: Column, scan: TextScan, counts: np.ndarray, sample: np.ndarray) -> None:
        self.dictionary, self.scan = column.dictionary, scan
        used = np.flatnonzero(counts)
        self.is_free_text = column.kind is Kind.CATEGORY and 2 * np.count_nonzero(counts == 1) > counts.sum()
        self.coded_entries = used[:0] if self.is_free_text else np.unique(sample).astype(np.int64)
        self.code_count = len(self.coded_entries) + 2
        codes = np.ones(len(counts), np.int32)
        codes[self.coded_entries] = np.arange(2, self.code_count)

        by_hash = used[:0] if self.is_free_text else used[scan.hashes[used].argsort()]
        self.hashes = scan.hashes[by_hash]
        self.hash_codes, self.hash_counts = (
            np.append(codes[by_hash], np.int32(1)),
            np.append(counts[by_hash], 0),
        )
        self.counts, self.frequencies = counts, Frequencies(counts[by_hash], 1.0)

        self.value_count = int(counts.sum())
        self.patterns = np.unique(scan.patterns[used])
        pattern_indexes = self.patterns.searchsorted(scan.patterns[used])
        self.pattern_counts = np.append(np.bincount(pattern_indexes, counts[used]), 0).astype(np.int64)
        self.pattern_frequencies = Frequencies(
            self.pattern_counts, PATTERN_PRIOR * max(len(self.patterns) - 1, 1) ** 2
        )
        self.has_many_values = len(used) >= MIN_PATTERN_VALUES
        examples = used[pattern_indexes == self.pattern_counts.argmax()]
        self.pattern_example = int(examples[counts[examples].argmax()]) if len(used) else -1

        frequent = np.flatnonzero(counts >= MIN_SPELLING_RATIO)
        self.frequent_entries = frequent[(-counts[frequent]).argsort(kind="stable")]
        target_count = min(MAX_SPELLING_TARGETS, MAX_SPELLING_COMPARISONS // max(len(used), 1))
        self.targets = self.frequent_entries[: 0 if self.is_free_text else target_count]
        spellings = np.full(len(counts), -1)
        spellings[used] = self._match_spellings(scan, used)
        # Valid codes often differ by one character. Then a rare variant of the same kind is little evidence.
        target_counts = np.append(counts, 0)[spellings[used]]
        is_valid = (counts[used] >= MIN_SPELLING_RATIO) | (target_counts < MIN_SPELLING_RATIO * counts[used])
        variants = used[is_valid & (target_counts > 0)]
        is_substitution = self._is_substitution(scan, variants, spellings[variants])
        fractions = np.bincount(is_substitution, minlength=2) / max(is_valid.sum(), 1)
        # In a large vocabulary, such as of names, some rare values resemble a frequent one by chance.
        exponent = 2 if len(used) <= MAX_SMALL_VOCABULARY else 1
        self.variant_chances = np.minimum(fractions / CODE_FRACTION, 1) ** exponent
        self.variant_prior = VARIANT_PRIOR / max(is_valid.sum(), 1)
        self.entries = self._build_entries(column.dictionary, scan, codes, counts, spellings, own_count=1)

    def look_up(self, dictionary: pa.Array, entries: np.ndarray) -> tuple[TextEntries, np.ndarray]:
        """Return the statistics of new rows' `entries` (-1 for NULL) of `dictionary`, and their indexes in these."""
        if len(dictionary) > len(entries):
            used, indexes = np.unique(entries[entries >= 0], return_inverse=True)
            dictionary, entries = dictionary.take(used), entries.copy()
            entries[entries >= 0] = indexes
        scan = scan_text(dictionary)
        indexes = find_keys(self.hashes, scan.hashes)
        spellings = self._match_spellings(scan, np.arange(len(dictionary)))
        codes, counts = self.hash_codes[indexes], self.hash_counts[indexes]
        return self._build_entries(dictionary, scan, codes, counts, spellings, own_count=0), entries

    def get_text(self, entry: int) -> str | None:
        return None if entry < 0 else self.dictionary[int(entry)].as_py()  # type: ignore[index]

    def _match_spellings(self, scan: TextScan, entries: np.ndarray) -> np.ndarray:
        matches = np.empty(len(entries), np.int64)
        match_spellings(scan, entries, self.scan, self.targets, matches)
        return matches

    def _is_substitution(self, scan: TextScan, entries: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Test for other characters in the same layout, which is how valid codes usually differ."""
        has_same_layout = scan.layouts[entries] == self.scan.layouts[targets]
        return has_same_layout & (scan.character_sets[entries] != self.scan.character_sets[targets])

    def _build_entries(
        self,
        dictionary: pa.Array,
        scan: TextScan,
        codes: np.ndarray,
        counts: np.ndarray,
        spellings: np.ndarray,
        own_count: int,
    ) -> TextEntries:
        odds = np.ones((3, len(codes) + 1))
        if not self.is_free_text:
            odds[RARITY, :-1] = self.frequencies.compute_odds(counts, own_count)
        variants = np.flatnonzero(spellings >= 0)
        if self.has_many_values:  # Then "v121" is another code than "v12", not a misspelling of it.
            variants = variants[scan.stems[variants] != self.scan.stems[spellings[variants]]]
        if len(variants):
            excess = self.counts[spellings[variants]] / (
                MIN_SPELLING_RATIO * (counts[variants] + 1 - own_count)
            )
            is_substitution = self._is_substitution(scan, variants, spellings[variants])
            chance = self.variant_chances[is_substitution.astype(int)] + self.variant_prior / excess
            odds[SPELLING, variants] = np.where(
                (excess >= 1) & (chance < 1), odds[RARITY, variants] / chance, 1
            )
        if self.has_many_values:
            pattern_counts = self.pattern_counts[find_keys(self.patterns, scan.patterns)]
            odds[PATTERN, :-1] = sharpen_odds(
                self.pattern_frequencies.compute_odds(pattern_counts, own_count), self.value_count
            )
        return TextEntries(
            dictionary, np.concatenate([codes, np.zeros(1, np.int32)]), counts, spellings, odds
        )
