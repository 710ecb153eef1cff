"""Fresh preferences: K answers to each prompt, ranked by a judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.records import Comparison, PromptRow, Response
from rlhf_core.data.splits import Split
from rlhf_core.hashing import derive_seed, generator
from rlhf_core.judges.base import Comparer, Request
from rlhf_core.models.policy import Policy
from rlhf_core.reporter import SILENT, Reporter

ANSWERS_PER_PART = 256


def prompts_to_collect(split: Split, count: int, round_number: int, seed: int) -> list[PromptRow]:
    """Training and held-out prompts in proportion. Rounds take turns through one shuffled order."""
    train, heldout = split.pool("train"), split.pool("heldout")
    held = -(-count * len(heldout) // (len(train) + len(heldout)))
    chosen: list[PromptRow] = []
    for rows, wanted in ((train, count - held), (heldout, held)):
        order = generator(seed, "collect").permutation(len(rows))
        chosen += [
            rows[order[index % len(rows)]] for index in range((round_number - 1) * wanted, round_number * wanted)
        ]
    return chosen


@dataclass(frozen=True)
class Collector:
    policy: Policy
    policy_version: str
    judge: Comparer
    responses: int

    def collect(
        self, rows: Sequence[PromptRow], seed: int, folder: Path, reporter: Reporter = SILENT
    ) -> list[Comparison]:
        """Each part is saved in `folder` once judged, so that a rerun continues after it."""
        comparisons = []
        size = max(1, ANSWERS_PER_PART // self.responses)
        for start in range(0, len(rows), size):
            part = folder / f"part-{start:08d}.parquet"
            if not part.exists():
                reporter.progress("Collecting", start, len(rows))
                write_comparisons(part, self._compare(rows[start : start + size], derive_seed(seed, start)))
            comparisons += read_comparisons(part)
        reporter.progress("Collecting", len(rows), len(rows))
        return comparisons

    def _compare(self, rows: Sequence[PromptRow], seed: int) -> list[Comparison]:
        answers = iter(self.policy.answer([row.prompt for row in rows for _ in range(self.responses)], seed))
        requests = [Request(r.prompt, tuple(next(answers).text for _ in range(self.responses)), r.extra) for r in rows]
        return [
            Comparison(r.prompt, tuple(Response(text, self.policy_version) for text in r.responses), (vote,), r.row)
            for r, vote in zip(requests, self.judge.compare(requests), strict=True)
            if vote is not None
        ]
