"""The user's Python class as a judge: `kind: FILE.py:CLASS`."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.data.records import PromptRow, Vote
from rlhf_core.errors import InputError
from rlhf_core.hashing import digest
from rlhf_core.judges.base import Comparer, Request, Scorer, all_responses
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.plugin_class import JudgeClass
from rlhf_core.judges.settings import PluginJudge
from rlhf_core.judges.user_code import as_list, checked_scores, naming_errors
from rlhf_core.models.catalog import ModelCatalog
from rlhf_core.plugins import Plugin
from rlhf_core.reporter import SILENT, Reporter


@dataclass(frozen=True)
class PluginScorer:
    """Calls the `score` method of the user's object, and checks the scores."""

    plugin: Plugin
    scorer: Scorer

    def score(self, requests: Sequence[Request]) -> list[float]:
        with naming_errors(self.plugin):
            result = _run_to_end(self.scorer.score(_copies(requests)))
        return checked_scores(self.plugin, result, all_responses(requests))


@dataclass(frozen=True)
class PluginComparer:
    """Calls the `compare` method of the user's object, and checks the votes."""

    plugin: Plugin
    comparer: Comparer

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        with naming_errors(self.plugin):
            result = _run_to_end(self.comparer.compare(_copies(requests), reporter))
        results = as_list(result)
        if results is None or len(results) != len(requests):
            raise self._bad_result(result, f"{len(requests)} request(s)")
        return [self._checked_votes(votes, request) for votes, request in zip(results, requests, strict=True)]

    def _checked_votes(self, result: Any, request: Request) -> tuple[Vote, ...]:
        """The votes on one request. One that does not say who gave it is recorded as a model's, by this judge."""
        size = len(request.responses)
        votes = as_list(result)
        if votes is None or not all(_ranks_responses(vote, size) for vote in votes):
            raise self._bad_result(result, f"a request with {size} responses")
        signed = []
        for vote in votes:
            ranks = tuple(None if rank is None else int(rank) for rank in vote.ranks)  # JSON cannot hold NumPy's
            voter_kind = "model" if vote.voter_kind == "unknown" else vote.voter_kind
            signed.append(replace(vote, ranks=ranks, voter_kind=voter_kind, voter=vote.voter or self.plugin.name))
        return tuple(signed)

    def _bad_result(self, result: Any, asked: str) -> InputError:
        return InputError(
            f"The judge {self.plugin.name} returned {result!r:.60} for {asked}. It must return a list of votes for "
            "each request, and each Vote must have a whole number or None for each response."
        )


def _ranks_responses(vote: Any, size: int) -> bool:
    """Whether this is a Vote with a place, or None, for each of `size` responses."""
    ranks = as_list(vote.ranks) if isinstance(vote, Vote) else None
    if ranks is None or len(ranks) != size:
        return False
    return all(rank is None or hasattr(rank, "__index__") for rank in ranks)


def _copies(requests: Sequence[Request]) -> list[Request]:
    """The requests with copies of their rows, so that the user's code cannot change the stored ones."""
    return [replace(request, row=copy.deepcopy(dict(request.row))) for request in requests]


def _run_to_end(result: Any) -> Any:
    """A generator's items, so that its errors are raised here. Anything else is returned as it is."""
    return list(result) if inspect.isgenerator(result) else result


class PluginKind(JudgeKind[PluginJudge]):
    """Any class with `score` or `compare`. Its identity is its name, the hash of its file and its settings."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        judge_class = JudgeClass.load(self.settings.kind)
        options = judge_class.changed_options(self.settings.options)
        identity = f"{judge_class.plugin.identity} ({digest(options)[:8]})"
        return Judge(self.settings, judge_class.plugin.name, identity, judge_class.gives_scores)

    def load(self, context: JudgeContext) -> Scorer | Comparer:
        judge_class = JudgeClass.load(self.settings.kind)
        plugin = judge_class.plugin
        arguments = judge_class.arguments(self.settings.options)
        with naming_errors(plugin):
            instance = plugin.value(**arguments)
        if judge_class.gives_scores:
            return PluginScorer(plugin, instance)
        return PluginComparer(plugin, instance)

    def check(self, rows: Sequence[PromptRow]) -> None:
        JudgeClass.load(self.settings.kind)
