"""Writing preferences and demonstrations as a stage's output, and saying what they hold."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf_core.data.description import Description, describe
from rlhf_core.data.parquet import ANSWERS_FILE, COMPARISONS_FILE, write_answers, write_comparisons
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import Reading
from rlhf_core.rounds.setup import Workdir
from rlhf_core.runtime.reporter import Reporter


def save_comparisons(comparisons: Sequence[Comparison], workdir: Workdir) -> Description:
    """Write them into the stage's output, and report their counts."""
    reporter = workdir.reporter
    counts = describe(comparisons)
    reporter.say(f"  {counts.comparisons:,} comparisons: {counts.pairs:,} decided pairs and {counts.ties:,} ties.")
    if counts.ratings:
        reporter.say(f"  {counts.ratings:,} ratings: {counts.good_ratings:,} good.")
    if counts.contradictions:
        reporter.say(f"  {counts.contradictions:,} pair(s) have votes for both sides.")
    if counts.ratings and not counts.pairs and counts.good_ratings in (0, counts.ratings):
        reporter.say("  Warning: every rating is the same, so there is nothing to learn. Both kinds are needed.")
    elif not counts.pairs and not counts.ratings:
        reporter.say("  Warning: every vote is a tie, so there is nothing to learn. Check the judge or the file.")
    reporter.metrics({f"data/{name}": value for name, value in numbers_in(counts).items()})
    write_comparisons(workdir.output / COMPARISONS_FILE, comparisons)
    return counts


def count_votes(comparisons: Sequence[Comparison]) -> int:
    return sum(len(comparison.votes) for comparison in comparisons)


def numbers_in(description: Description) -> dict[str, float]:
    """The fields that are single numbers, by name."""
    return {name: value for name, value in vars(description).items() if isinstance(value, int | float)}


def save_demonstrations(answers: Sequence[AnsweredPrompt], workdir: Workdir) -> dict[str, int]:
    """Write them into the stage's output, and report their number."""
    workdir.reporter.say(f"  {len(answers):,} answers to learn.")
    write_answers(workdir.output / ANSWERS_FILE, answers)
    model_written = sum("written_by_model" in answer.extra for answer in answers)
    return {"answers": len(answers), "model_written": model_written}


def report_reading(reading: Reading[Any], reporter: Reporter) -> None:
    """Pass on what a reader noticed in a file, with a table of the rows that it skipped."""
    for remark in reading.remarks():
        reporter.say(f"  {reading.source}: {remark}")
    if reading.skipped:
        reporter.table("skipped", [asdict(row) for row in reading.skipped])
