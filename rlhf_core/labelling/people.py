"""People as the judge."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.records import Vote
from rlhf_core.errors import WaitingForLabels
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.labelling.queue import Batch, LabelQueue, item_key
from rlhf_core.reporter import SILENT, Reporter


@dataclass(frozen=True)
class People:
    queue: LabelQueue
    batch: Batch
    settings: HumanJudge

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """One call is the whole batch. Nobody is asked to choose among identical answers."""
        keys = [item_key(request) for request in requests]
        worth_asking = {key: r for key, r in zip(keys, requests, strict=True) if len(set(r.responses)) > 1}
        tally = self.queue.post(self.batch, self.settings, worth_asking)
        if not tally.ready:
            skipped = " All were skipped, and at least one needs a vote." if tally.done >= tally.needed else ""
            raise WaitingForLabels(
                f"Waiting for labels: {tally.done:,} of the {tally.needed:,} items needed are done.{skipped}"
            )
        labelled = self.queue.labelled(self.batch)
        # A request that came twice was asked once, and its votes must count once.
        return [labelled.pop(key).votes if key in labelled else () for key in keys]
