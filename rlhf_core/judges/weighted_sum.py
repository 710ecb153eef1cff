"""Several named judges as one: `kind: sum`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.hashing import digest
from rlhf_core.judges.base import Request, Scorer, ScoresWithParts, all_responses, parts_of
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.registry import check_judge, identify_judge, load_scorer, try_judge
from rlhf_core.judges.settings import SumJudge
from rlhf_core.models.catalog import ModelCatalog


@dataclass(frozen=True)
class WeightedSum:
    """Scores an answer by the sum of its parts' scores, each times its weight. Both mappings are by the part's name."""

    scorers: Mapping[str, Scorer]
    weights: Mapping[str, float]

    def score(self, requests: Sequence[Request]) -> ScoresWithParts:
        totals = [0.0] * len(all_responses(requests))
        parts: dict[str, Sequence[float | None]] = {}
        for name, scorer in self.scorers.items():
            scores = scorer.score(requests)
            totals = [total + self.weights[name] * score for total, score in zip(totals, scores, strict=True)]
            parts[name] = list(scores)
            for inner_name, inner_scores in parts_of(scores).items():
                parts[f"{name}/{inner_name}"] = inner_scores
        return ScoresWithParts(totals, parts)


class SumKind(JudgeKind[SumJudge]):
    """`kind: sum`. Its identity is a hash of its parts' names, identities and weights."""

    gets_whole_replies = True  # each part has its own `sees_reasoning`

    def identify(self, catalog: ModelCatalog) -> Judge:
        described = {}
        for name, part in self.settings.parts.items():
            judge = identify_judge(part.judge, catalog)
            if not judge.gives_scores:
                raise InputError(f"The part '{name}' is {judge.name}, which only compares. Use one that scores.")
            described[name] = (judge.identity, part.weight)
        return Judge(self.settings, f"the sum of {', '.join(described)}", f"sum@{digest(described)[:16]}")

    def load(self, context: JudgeContext) -> WeightedSum:
        scorers = {}
        for name, judge in self.settings.part_judges.items():
            # The weights are for normalised rewards, so no part gives raw scores.
            scorers[name] = load_scorer(judge, replace(_context_of_part(context, name), raw=False))
        return WeightedSum(scorers, {name: part.weight for name, part in self.settings.parts.items()})

    def check(self, rows: Sequence[PromptRow]) -> None:
        for judge in self.settings.part_judges.values():
            check_judge(judge, rows)

    def try_once(self, context: JudgeContext) -> None:
        for name, judge in self.settings.part_judges.items():
            try_judge(judge, _context_of_part(context, name))


def _context_of_part(context: JudgeContext, name: str) -> JudgeContext:
    """Each part counts its calls towards a `max_calls` of its own."""
    return replace(context, account=context.account and f"{context.account} {name}")
