"""Formats the notes of an `outliers` result."""

from collections.abc import Collection, Mapping, Sequence

from ptreedb.common.messages import format_count, format_list
from ptreedb.detectors.flags import format_cluster_note
from ptreedb.detectors.interface import Scores
from ptreedb.operators.outliers.plan import OutlierPlan

MAX_DETECTOR_NOTES = 8


def format_summary_note(plan: OutlierPlan, k_values: Collection[int], group_count: int = 1) -> str:
    """Return the first note, which starts with the method's name."""
    options = plan.options
    note = f"{options.method} on {format_count(plan.rows.root_count, 'row')}"
    if options.per:
        note += f" in {group_count:,} groups"
    if options.reference is not None:
        note += f", against a reference of {plan.training_rows.root_count:,}"
    if "k" in options.detector.parameters and k_values:
        note += f", k = {min(k_values)} to {max(k_values)}" if len(k_values) > 1 else f", k = {min(k_values)}"
    return f"{note}, cosine distance." if options.metric == "cosine" else f"{note}, scale {options.scale}."


def format_missing_notes(incomplete_count: int, unscored_counts: Mapping[str, int]) -> list[str]:
    """Report the rows that were scored despite a missing value, and the unscored rows by reason."""
    notes = (
        [f"Scored on the columns that they have: {incomplete_count:,} of the rows."]
        if incomplete_count
        else []
    )
    if unscored_counts:
        by_frequency = sorted(unscored_counts.items(), key=lambda item: -item[1])
        reasons = format_list(f"{reason} ({count:,})" for reason, count in by_frequency)
        notes.append(f"Unscored: {sum(unscored_counts.values()):,} of the rows. Reasons: {reasons}.")
    return notes


def format_detector_notes(batches: Sequence[Scores]) -> list[str]:
    """Combine the detector's notes on each batch."""
    summaries = [scores.cluster_summary for scores in batches if scores.cluster_summary]
    notes = list(dict.fromkeys(note for scores in batches for note in scores.notes))
    if len(notes) > MAX_DETECTOR_NOTES:
        notes[MAX_DETECTOR_NOTES:] = [f"And {len(notes) - MAX_DETECTOR_NOTES:,} such notes on other groups."]
    return [format_cluster_note(summaries), *notes] if summaries else notes
