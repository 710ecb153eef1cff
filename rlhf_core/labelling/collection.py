"""Fresh preferences: K answers to each prompt, ranked by a judge."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rlhf_core.atomic import atomic_path
from rlhf_core.data.records import Comparison, PromptRow, Response, Vote
from rlhf_core.data.splits import Side, Split
from rlhf_core.distributed.group import ALONE, Group
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import require_format
from rlhf_core.generation.policy import Policy
from rlhf_core.hashing import derive_seed, generator
from rlhf_core.judges.base import Comparer, RankByScore, Request
from rlhf_core.labelling.selection import closest_in_length
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource
from rlhf_core.reporter import SILENT, Reporter

ANSWERS_PER_PART = 256
FORMAT = 1


def share_out(split: Split, count: int) -> dict[Side, int]:
    """Training and held-out prompts in proportion."""
    train, heldout = len(split.pool("train")), len(split.pool("heldout"))
    held = min(count - 1, -(-count * heldout // (train + heldout)))
    return {"train": count - held, "heldout": held}


def prompts_to_collect(split: Split, side: Side, count: int, round_number: int, seed: int) -> list[PromptRow]:
    """Rounds take turns through one shuffled order."""
    rows = split.pool(side)
    order = generator(seed, "collect").permutation(len(rows))
    return [rows[order[index % len(rows)]] for index in range((round_number - 1) * count, round_number * count)]


@dataclass(frozen=True)
class Collector:
    """Each part of the work is saved in `folder`, so that a rerun continues after it, with the very same answers."""

    responses: int
    folder: Path
    reporter: Reporter = SILENT
    group: Group = ALONE

    def answer(
        self, policy: Callable[[], Policy], rows: Sequence[PromptRow], seed: int, *, balance_lengths: bool = False
    ) -> list[Request]:
        drawn = self.responses * (2 if balance_lengths else 1)

        def sample(part: slice) -> list[Any]:
            prompts = [row.prompt for row in rows[part] for _ in range(drawn)]
            texts = [answer.text for answer in policy().answer(prompts, derive_seed(seed, part.start))]
            groups = [texts[start : start + drawn] for start in range(0, len(texts), drawn)]
            return [closest_in_length(group, self.responses) for group in groups] if balance_lengths else list(groups)

        texts = self._in_parts("Answering", f"answers-{seed}", len(rows), sample)
        return [Request(row.prompt, tuple(own), row.extra) for row, own in zip(rows, texts, strict=True)]

    def judge(self, judge: Comparer, requests: Sequence[Request], version: str) -> list[Comparison]:
        """`version` wrote the answers. Comparers other than scorers keep their own record, and get all at once."""
        if isinstance(judge, RankByScore):
            ranks = self._in_parts(
                "Judging", "ranks", len(requests), lambda p: [v.ranks for (v,) in judge.compare(requests[p])]
            )
            votes: list[tuple[Vote, ...]] = [(Vote(tuple(each), "model", judge.name),) for each in ranks]
        else:
            votes = judge.compare(requests, self.reporter)
        return [
            Comparison(r.prompt, tuple(Response(text, version) for text in r.responses), own, r.row)
            for r, own in zip(requests, votes, strict=True)
            if own
        ]

    def _in_parts(self, label: str, name: str, count: int, work: Callable[[slice], list[Any]]) -> list[Any]:
        results, size = [], max(1, ANSWERS_PER_PART // self.responses)
        for start in range(0, count, size):
            path = self.folder / f"{name}-{start:08d}.json"
            if (content := self.group.agree(path.read_text() if path.exists() else None)) is None:
                self.reporter.progress(label, start, count)
                content = json.dumps({"format": FORMAT, "results": work(slice(start, start + size))})
                if self.group.leads:
                    with atomic_path(path) as draft:
                        draft.write_text(content)
            stored = json.loads(content)
            require_format(stored["format"], FORMAT, str(path))
            results += stored["results"]
        self.reporter.progress(label, count, count)
        return results


@dataclass(frozen=True)
class Answering:
    """`Collector.answer` as plain data, for any process to run."""

    policy: ModelSource
    sampling: Sampling
    rows: Sequence[PromptRow]
    responses: int
    seed: int
    folder: Path
    balance_lengths: bool = False
    template: bool = False  # whether a model with no chat template gets one

    def __call__(self, hardware: Hardware, reporter: Reporter) -> list[Request]:
        policy = cache(lambda: Policy.load(self.policy, self.sampling, hardware, template=self.template))
        collector = Collector(self.responses, self.folder, reporter, hardware.group)
        return collector.answer(policy, self.rows, self.seed, balance_lengths=self.balance_lengths)
