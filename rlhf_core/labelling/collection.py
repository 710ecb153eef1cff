"""Collecting fresh preferences: the policy gives several answers to each prompt, and a judge ranks them."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rlhf_core.data.records import Comparison, PromptRow, Vote
from rlhf_core.data.splits.sides import Side, Split
from rlhf_core.data.transcripts import answers_as_json, answers_from_json, as_response
from rlhf_core.distributed.group import ALONE, Group
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Environment
from rlhf_core.errors import require_format
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Comparer, RankByScore, Request
from rlhf_core.labelling.selection import closest_in_length
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.hashing import derive_seed, generator
from rlhf_core.runtime.reporter import SILENT, Reporter

ANSWERS_PER_PART = 256
FORMAT = 3


def divide_prompts(split: Split, count: int) -> dict[Side, int]:
    """Divide `count` prompts between the training and held-out sides, in proportion. Training gets at least one."""
    train_size = len(split.pool("train"))
    heldout_size = len(split.pool("heldout"))
    heldout_share = math.ceil(count * heldout_size / (train_size + heldout_size))
    heldout = min(count - 1, heldout_share)
    return {"train": count - heldout, "heldout": heldout}


def prompts_to_collect(split: Split, side: Side, count: int, round_number: int, seed: int) -> list[PromptRow]:
    """The `count` prompts of one side for a round. Each round takes the next ones of one shuffle, which wraps round."""
    rows = split.pool(side)
    order = generator(seed, "collect").permutation(len(rows))
    start = (round_number - 1) * count
    return [rows[order[position % len(rows)]] for position in range(start, start + count)]


@dataclass(frozen=True)
class Collector:
    """Samples answers and has them judged, in parts.

    Each part is saved in `folder`, so that a rerun continues after the last one, with the very same answers.
    """

    responses: int  # to each prompt
    folder: Path
    reporter: Reporter = SILENT
    group: Group = ALONE

    def answer(
        self,
        policy: Callable[[], Policy],
        rows: Sequence[PromptRow],
        seed: int,
        *,
        balance_lengths: bool = False,
        environment: Environment | None = None,
    ) -> list[Request]:
        """Sample `responses` answers to each prompt.

        `policy` is a function, so that nothing is loaded if every part is saved already. With `balance_lengths`, twice
        the answers are sampled, and those closest in length are kept.
        """
        sampled_per_prompt = 2 * self.responses if balance_lengths else self.responses

        def answer_part(part: slice) -> list[Any]:
            repeated = [row for row in rows[part] for _ in range(sampled_per_prompt)]
            episodes = play(policy(), repeated, derive_seed(seed, part.start), environment=environment)
            texts = [episode.said for episode in episodes]
            kept = []
            for start in range(0, len(texts), sampled_per_prompt):
                sampled = texts[start : start + sampled_per_prompt]
                kept.append(closest_in_length(sampled, self.responses) if balance_lengths else sampled)
            return list(map(answers_as_json, kept))

        answers = self._in_parts("Answering", f"answers-{seed}", len(rows), answer_part)
        return [
            Request.of(row.prompt, answers_from_json(own), row.extra) for row, own in zip(rows, answers, strict=True)
        ]

    def judge(self, judge: Comparer, requests: Sequence[Request], version: str) -> list[Comparison]:
        """Have the answers ranked, and return a comparison for each request that got a vote.

        `version` names the policy that wrote the answers. A scorer's verdicts are saved here, in parts. Any other judge
        keeps its own record, and gets all the requests at once.
        """
        if isinstance(judge, RankByScore):
            all_votes = self._rank_in_parts(judge, requests)
        else:
            all_votes = judge.compare(requests, self.reporter)
        comparisons = []
        for request, votes in zip(requests, all_votes, strict=True):
            if votes:
                responses = tuple(as_response(answer, version) for answer in request.answers)
                comparisons.append(Comparison(request.prompt, responses, votes, request.row))
        return comparisons

    def _rank_in_parts(self, judge: RankByScore, requests: Sequence[Request]) -> list[tuple[Vote, ...]]:
        def rank_part(part: slice) -> list[Any]:
            return [votes[0].ranks if votes else None for votes in judge.compare(requests[part])]

        rankings = self._in_parts("Judging", "ranks", len(requests), rank_part)
        return [(Vote(tuple(ranks), "model", judge.name),) if ranks else () for ranks in rankings]

    def _in_parts(self, label: str, file_prefix: str, count: int, work: Callable[[slice], list[Any]]) -> list[Any]:
        """Run `work` on consecutive slices of `count` prompts, and join its results, which must be JSON values.

        A slice whose file exists is read and not run. `label` is shown with the progress.
        """
        results = []
        prompts_per_part = max(1, ANSWERS_PER_PART // self.responses)
        for start in range(0, count, prompts_per_part):
            path = self.folder / f"{file_prefix}-{start:08d}.json"
            # All processes go by the leader's file, since they must do the work together or not at all.
            content = self.group.broadcast(path.read_text() if path.exists() else None)
            if content is None:
                self.reporter.progress(label, start, count)
                part = slice(start, start + prompts_per_part)
                content = json.dumps({"format": FORMAT, "results": work(part)})
                if self.group.is_main:
                    with atomic_path(path) as draft:
                        draft.write_text(content)
            stored = json.loads(content)
            require_format(stored["format"], FORMAT, str(path))
            results += stored["results"]
        self.reporter.progress(label, count, count)
        return results


@dataclass(frozen=True)
class Answering:
    """A call of `Collector.answer` as picklable data, so that it can be sent to worker processes and run there."""

    policy: ModelSource
    sampling: Sampling
    rows: Sequence[PromptRow]
    responses: int
    seed: int
    folder: Path
    balance_lengths: bool = False
    template: bool = False  # whether a model with no chat template gets one

    def __call__(self, hardware: Hardware, reporter: Reporter, environment: Environment | None = None) -> list[Request]:
        @cache
        def load_policy() -> Policy:
            return Policy.load(self.policy, self.sampling, hardware, template=self.template)

        collector = Collector(self.responses, self.folder, reporter, hardware.group)
        return collector.answer(
            load_policy, self.rows, self.seed, balance_lengths=self.balance_lengths, environment=environment
        )
