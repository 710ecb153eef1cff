"""The environment's own reward as a judge: `kind: environment`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.transcripts import as_transcript
from rlhf_core.judges.base import Request, Score, Scorer, ScoresWithParts, parts_of, terms_of
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import EnvironmentJudge
from rlhf_core.models.storage.catalog import ModelCatalog


class OwnReward:
    """Scores an episode by what its class's `get_reward` returned. It abstains on a text that was not played."""

    def score(self, requests: Sequence[Request]) -> list[Score]:
        episodes = [as_transcript(answer) for request in requests for answer in request.answers]
        # An instance that a call has hung cannot be asked. If that were an abstention, hanging it would beat failing.
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        lowest = min([0.0, *rewards]) if rewards else None
        return [lowest if episode.ending == "timeout" else episode.reward for episode in episodes]


@dataclass(frozen=True)
class PlusOwnReward:
    """A judge's score plus the environment's reward. An episode has no score if either abstains."""

    judge: Scorer

    def score(self, requests: Sequence[Request]) -> ScoresWithParts:
        scores = self.judge.score(requests)
        own = OwnReward().score(requests)
        totals = [None if None in pair else sum(filter(None, pair)) for pair in zip(scores, own, strict=True)]
        return ScoresWithParts(totals, parts_of(scores) | {"environment": own}, terms_of(scores))


class EnvironmentKind(JudgeKind[EnvironmentJudge]):
    """Its identity holds no code, since that of the environment is in the key of every stage that plays."""

    gets_whole_replies = True

    def identify(self, catalog: ModelCatalog) -> Judge:
        return Judge(self.settings, "the environment's reward", "environment")

    def load(self, context: JudgeContext) -> OwnReward:
        return OwnReward()
