"""People as the judge."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.records import Vote
from rlhf_core.errors import InputError, WaitingForLabels
from rlhf_core.judges.base import Request
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.labelling.overview import overviews
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import Batch, BatchProgress, item_key
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class People:
    """A comparer that puts its requests in the labelling queue, and returns the votes once there are enough."""

    queue: LabelQueue
    batch: Batch
    settings: HumanJudge
    excluded: tuple[str, ...] = ()  # the people whose votes the recipe withdraws

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """Return people's votes on each request, or raise `WaitingForLabels` until enough are in.

        The requests replace whatever the batch held, so one call must bring all of them. Nobody is asked to choose
        among identical answers.
        """
        keys = [item_key(request) for request in requests]
        worth_asking = {}
        for key, request in zip(keys, requests, strict=True):
            if len(set(request.side_by_side().responses)) > 1:
                worth_asking[key] = request
        progress = self.queue.post(self.batch, self.settings, worth_asking, self.excluded)
        if not progress.ready:
            raise WaitingForLabels(_waiting_message(self.batch, progress) + self._about_other_rubrics())
        labelled = self.queue.labelled(self.batch)
        # `pop`, because a request that came twice was asked once, and its votes must count once.
        return [labelled.pop(key).votes if key in labelled else () for key in keys]

    def _about_other_rubrics(self) -> str:
        of_round = [one for one in overviews(self.queue, self.batch.name) if one.batch.round == self.batch.round]
        (overview,) = [one for one in of_round if one.batch == self.batch]
        on_test = sum(one.all_votes for one in of_round if one is not overview and one.batch.purpose == "gold")
        set_aside = sum(other.votes for other in overview.other_rubrics if not other.kept)
        if not set_aside:
            return ""
        text = f" The rubric has changed, so {set_aside:,} vote(s) are set aside, and people are asked again."
        if on_test:
            text += f" New votes will train a new candidate, and the {on_test:,} on the final test will be of no use."
        return f"{text} If it was only reworded, keep the votes in the lead's view of `rlhf label`."


def _waiting_message(batch: Batch, progress: BatchProgress) -> str:
    lead = "Waiting for labels"
    if batch.purpose == "gold":
        lead = "The candidate is trained. Waiting for labels on its final test, which are new items"
    message = f"{lead}: {progress.done:,} of the {progress.needed:,} items needed are done."
    if progress.done >= progress.needed:
        message += " All were skipped, and at least one needs a vote."
    return message


class HumanKind(JudgeKind[HumanJudge]):
    """`kind: human`. Its identity holds no settings: the queue knows the rubric of each vote, and which votes stand."""

    gets_whole_replies = True  # they are stored with the votes, and the page folds the reasoning away

    def identify(self, catalog: ModelCatalog) -> Judge:
        return Judge(self.settings, "people", "people", gives_scores=False)

    def load(self, context: JudgeContext) -> People:
        if context.labels is None:
            raise InputError(
                "People label through a workspace's queue. Use `kind: human` in a recipe, with `rlhf run`."
            )
        batch = Batch(context.recipe_name, context.round, context.purpose)
        return People(LabelQueue(context.labels), batch, self.settings, context.excluded)
