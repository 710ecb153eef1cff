"""Several named judges as one: `kind: sum`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request, Score, Scorer, ScoresWithParts, parts_of, sum_of_parts, terms_of
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.registry import check_judge, identify_judge, load_scorer, try_judge
from rlhf_core.judges.settings import SumJudge
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.runtime.hashing import digest


@dataclass(frozen=True)
class WeightedSum:
    """Scores an answer by the sum of its parts' scores, each times its weight. Both mappings are by the part's name."""

    scorers: Mapping[str, Scorer]
    weights: Mapping[str, float]
    required: Collection[str] = ()  # the parts without whose score an answer has none

    def score(self, requests: Sequence[Request]) -> ScoresWithParts:
        parts: dict[str, Sequence[Score]] = {}
        terms = []
        for name, scorer in self.scorers.items():
            scores = scorer.score(requests)
            terms += terms_of(scores, self.weights[name])
            parts[name] = list(scores)
            for inner_name, inner_scores in parts_of(scores).items():
                parts[f"{name}/{inner_name}"] = inner_scores
        by_answer = zip(*(parts[name] for name in self.scorers), strict=True)
        totals = [self._total(dict(zip(self.scorers, scores, strict=True))) for scores in by_answer]
        return ScoresWithParts(totals, parts, terms)

    def _total(self, scores: Mapping[str, Score]) -> Score:
        if any(scores[name] is None for name in self.required):
            return None
        return sum_of_parts(None if score is None else self.weights[name] * score for name, score in scores.items())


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
        weights = {name: part.weight for name, part in self.settings.parts.items()}
        required = [name for name, judge in self.settings.part_judges.items() if judge.applies_to_every_answer]
        return WeightedSum(scorers, weights, required)

    def check(self, rows: Sequence[PromptRow]) -> None:
        for judge in self.settings.part_judges.values():
            check_judge(judge, rows)

    def try_once(self, context: JudgeContext) -> None:
        for name, judge in self.settings.part_judges.items():
            try_judge(judge, _context_of_part(context, name))


def _context_of_part(context: JudgeContext, name: str) -> JudgeContext:
    """Each part counts its calls towards a `max_calls` of its own."""
    return replace(context, account=context.account and f"{context.account} {name}")
