"""The user's Python class as a judge: `kind: FILE.py:CLASS`.

A class with `score` gives each answer a number. One with only `compare` returns votes, each of which ranks the answers.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.credentials import changes_no_result
from rlhf_core.data.records import PromptRow, Vote
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Comparer, Request, Score, Scorer, all_responses, one_by_one
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.plugin_class import JudgeClass
from rlhf_core.judges.settings import PluginJudge
from rlhf_core.judges.user.calling import as_list, checked_scores, naming_errors
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.plugins import Plugin
from rlhf_core.runtime.hashing import digest, hash_file
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class PluginScorer:
    """Calls the `score` method of the user's object, and checks the scores."""

    plugin: Plugin  # the imported class, which error messages name
    scorer: Scorer  # the user's instance of it

    def score(self, requests: Sequence[Request]) -> list[Score]:
        if any(request.transcripts for request in requests):
            requests = one_by_one(requests)
        with naming_errors(self.plugin):
            result = _drain_generator(self.scorer.score(_with_copied_rows(requests)))
        return checked_scores(self.plugin, result, all_responses(requests))


@dataclass(frozen=True)
class PluginComparer:
    """Calls the `compare` method of the user's object, and checks the votes."""

    plugin: Plugin  # the imported class, which error messages name
    comparer: Comparer  # the user's instance of it

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        requests = [request.side_by_side() for request in requests]
        with naming_errors(self.plugin):
            result = _drain_generator(self.comparer.compare(_with_copied_rows(requests), reporter))
        votes_by_request = as_list(result)  # None if the result is nothing like a list
        if votes_by_request is None or len(votes_by_request) != len(requests):
            raise self._bad_result(result, f"{len(requests)} request(s)")
        return [self._checked_votes(votes, request) for votes, request in zip(votes_by_request, requests, strict=True)]

    def _checked_votes(self, result: Any, request: Request) -> tuple[Vote, ...]:
        """Check the votes that were returned for one request, and make them fit to store.

        A vote that names no voter gets this judge's name, and one of unknown `voter_kind` is recorded as a model's.
        """
        response_count = len(request.responses)
        votes = as_list(result)
        if votes is None or not all(_is_valid_vote(vote, response_count) for vote in votes):
            raise self._bad_result(result, f"a request with {response_count} responses")
        checked = []
        for vote in votes:
            # A rank may be a NumPy integer, which JSON cannot hold.
            ranks = tuple(None if rank is None else int(rank) for rank in vote.ranks)
            voter_kind = "model" if vote.voter_kind == "unknown" else vote.voter_kind
            checked.append(replace(vote, ranks=ranks, voter_kind=voter_kind, voter=vote.voter or self.plugin.name))
        return tuple(checked)

    def _bad_result(self, result: Any, asked: str) -> InputError:
        return InputError(
            f"The judge {self.plugin.name} returned {result!r:.60} for {asked}. It must return a list of votes for "
            "each request, and each Vote must have a whole number or None for each response."
        )


def _is_valid_vote(vote: Any, response_count: int) -> bool:
    """Whether this is a Vote with an integer rank, or None, for each of the responses."""
    if not isinstance(vote, Vote):
        return False
    ranks = as_list(vote.ranks)
    if ranks is None or len(ranks) != response_count:
        return False
    return all(rank is None or hasattr(rank, "__index__") for rank in ranks)  # Python's and NumPy's integers have it


def _with_copied_rows(requests: Sequence[Request]) -> list[Request]:
    """The requests with copies of their rows, so that the user's code cannot change the stored ones."""
    return [replace(request, row=copy.deepcopy(dict(request.row))) for request in requests]


def _drain_generator(result: Any) -> Any:
    """Turn a generator into a list, so that the user's code runs, and fails, now. Return anything else as it is."""
    return list(result) if inspect.isgenerator(result) else result


class PluginKind(JudgeKind[PluginJudge]):
    """Any class with `score` or `compare`. Its identity is its name, its code's hash and its settings, less keys."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        judge_class = JudgeClass.load(self.settings.kind)
        options = judge_class.changed_options(self.settings.options)
        options = {name: value for name, value in options.items() if not changes_no_result(name, value)}
        options |= {name: hash_file(path) for name, path in judge_class.input_files(self.settings.options).items()}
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
        """Import the class, so that a fault in its file shows early. It is not tried on the rows."""
        JudgeClass.load(self.settings.kind)
