"""Judging policies side by side, outside any round.

The first policy is the baseline. Guards are limits on how far another's answers may move from the baseline's, in
length, variety, repetition and fluency. Suites are further prompts with their own scorer.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from typing import Any

from rlhf_core.data.splits.sides import Split, SplitPrompt, across_families
from rlhf_core.data.splits.unseen import TrainingPrompts
from rlhf_core.environments.environment import rows_to_play
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.evaluation.authority import Authority, Word
from rlhf_core.evaluation.merit import Merit
from rlhf_core.evaluation.pairing import Pairing, judge_pairings, scored_by
from rlhf_core.evaluation.policy_evidence import Match, PolicyEvidence
from rlhf_core.evaluation.promotion import level_of
from rlhf_core.evaluation.rival_settings import AnyRival, StoredRival
from rlhf_core.evaluation.statistics.head_to_head import fit_ratings
from rlhf_core.evaluation.statistics.sign_test import sign_test
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.recipe.episodes import require_rivals_can_play
from rlhf_core.reports.page import Page, Tone
from rlhf_core.reports.policy_page import policy_page
from rlhf_core.rounds.contenders import as_in_recipe, with_its_own_system
from rlhf_core.rounds.contest import enter, open_contest
from rlhf_core.rounds.gold import doubts_that_count
from rlhf_core.rounds.lengths import fit_prompts, settle_cap, settle_serving
from rlhf_core.rounds.rivals import look_up_answers, rival_answers
from rlhf_core.rounds.setup import Setup, Workdir


@dataclass(frozen=True)
class CompareInput:
    models: Sequence[str]  # the names of the policies and the rivals. The first policy is the baseline
    split: Split
    prompts: Sequence[SplitPrompt]  # those that every policy answers
    judge: Scorer | Comparer
    judge_name: str
    judge_description: str  # for the report: who the judge is, and how far it is independent
    judge_failed: bool = False  # True if the judge is a trained model that failed its accuracy checks
    proxy: JudgeSettings | None = None  # a reward, whose scores are shown beside the judge's
    judge_settings: JudgeSettings | None = None  # None for a plain function
    rivals: Mapping[str, AnyRival] = field(default_factory=dict)  # by their names in `models`
    word: Word | None = None  # on which the verdict rests, if more is known than the judge's settings say

    @property
    def policies(self) -> list[str]:
        return [model for model in self.models if model not in self.rivals]


@dataclass(frozen=True)
class Compared:
    evidence: PolicyEvidence
    page: Page
    rests_on: Authority

    def as_json(self) -> dict[str, Any]:
        """What `rlhf compare --json` prints, without the report's path."""
        evidence = self.evidence
        return {
            "ratings": {name: rating.value for name, rating in evidence.ratings.items()},
            "rating_intervals": {name: [rating.low, rating.high] for name, rating in evidence.ratings.items()},
            "pairs": [_pair_as_json(match) for match in evidence.matches],
            "guards_unchecked": evidence.rivals,
            "guard_failures": {entrant.name: entrant.failures for entrant in evidence.entrants},
            "alarms": [{"where": raised.where, **asdict(raised.alarm)} for raised in evidence.alarms],
            "verdict": self.page.verdict,
            "gold": evidence.gold,
            "rests_on": self.rests_on,
        }


def prompts_new_to_all(
    split: Split, name: str, trainings: Sequence[TrainingPrompts], count: int, rivals: Iterable[AnyRival] = ()
) -> list[SplitPrompt]:
    """Up to `count` test prompts that no model was trained on, and that every file of answers has.

    `name` is the split's, for the error.
    """
    rows = split.pool("test")
    for training in trainings:
        rows = training.unseen(rows)
    if not rows:
        raise InputError(f"{name} has no test prompts that are new to all. Add prompts, or raise `split.test`.")
    for rival in rivals:
        if isinstance(rival, StoredRival):
            answered = look_up_answers(rival, [row.prompt for row in rows])
            if not answered:
                raise InputError(f"{rival.answers} answers none of the {len(rows):,} test prompts of {name}.")
            rows = [rows[index] for index in answered]
    return across_families(rows, count)


def compare_policies(setup: Setup, given: CompareInput, workdir: Workdir) -> Compared:
    """Have every policy and rival answer the prompts, and the judge compare every two of them."""
    if setup.recipe.environment:
        try:
            require_rivals_can_play(given.rivals)
        except ValueError as error:
            raise InputError(f"In this comparison, {error}") from None
    given = replace(given, prompts=rows_to_play(given.prompts, setup.recipe.gold_environment))
    split = Split(given.prompts)
    policies = given.policies
    if policies:
        setup = _with_common_limit(setup, given, workdir)
        split = fit_prompts(setup, policies[0], split)
    prompts = split.pool("test")
    contest = open_contest(setup, given.split, prompts, gold=given.judge, proxy=given.proxy)
    rivals = {
        name: scored_by(given.judge, prompts, rival_answers(setup, name, rival, prompts, split, workdir))
        for name, rival in given.rivals.items()
    }
    entries = {}
    for number, model in enumerate(policies, 1):
        role = f"policy {number}"
        policy, baseline = (with_its_own_system(setup, as_in_recipe(setup, name)) for name in (model, policies[0]))
        entries[model] = enter(setup, contest, role, policy, baseline, setup.seed(f"test {role}"), workdir)
    sides = {model: entry.answers.scored for model, entry in entries.items()} | rivals
    pairs = [(later, earlier) for earlier, later in combinations(given.models, 2)]
    pairings = [Pairing.of(prompts, sides[later], sides[earlier]) for later, earlier in pairs]
    shares = judge_pairings(given.judge, pairings, workdir.reporter)

    evidence = contest.evidence(entries, dict(zip(pairs, shares, strict=True)), rivals=rivals)
    if not all(match.points for match in evidence.matches):
        raise RlhfError(f"The judge {given.judge_name} gave no vote on any prompt. Use a stronger one.")
    evidence.gold = given.judge_description
    evidence.ratings = fit_ratings([game for match in evidence.matches for game in match.games()])
    for number, model in enumerate(given.models, 1):
        workdir.reporter.metrics({f"gold/rating_{number}": evidence.ratings[model].value})
    merits = [doubts_that_count(match.merit, setup.recipe, given.judge_settings) for match in evidence.matches]
    word = given.word or Word.of(given.judge_settings)
    page = _page(setup.recipe.name, evidence, merits, word, judge_failed=given.judge_failed)
    return Compared(evidence, page, word.authority)


def _with_common_limit(setup: Setup, given: CompareInput, workdir: Workdir) -> Setup:
    """Each policy decodes as its own files say, unless `policy.serving` does. All get the longest limit of any."""
    setup = settle_cap(setup, given.policies[0], given.prompts, workdir)
    limits = [
        settle_serving(setup, model, given.prompts, workdir).sampling.serving.max_new_tokens for model in given.policies
    ]
    serving = setup.sampling.serving.model_copy(update={"max_new_tokens": max(filter(None, limits))})
    return replace(setup, settled=setup.sampling.model_copy(update={"serving": serving}))


def _page(name: str, evidence: PolicyEvidence, merits: Sequence[Merit], word: Word, *, judge_failed: bool) -> Page:
    """The report, headed by who rates highest and whether that can be believed."""
    leader = next(iter(evidence.ratings))
    level = level_of(attempt=1)
    unclear = []
    doubts = []
    for match, merit in zip(evidence.matches, merits, strict=True):
        if leader not in (match.a, match.b):
            continue
        has_a_lead = _clearly_wins(leader, match)
        if merit.p_at_worst > level:
            doubts.append("the judge gave no verdict too often")
        elif has_a_lead and merit.p_at_equal_length > level:
            doubts.append("its answers are longer, and show no gain at equal length")
        elif has_a_lead:
            continue
        unclear.append(match.b if match.a == leader else match.a)
    tone: Tone
    if len(set(evidence.ratings.values())) == 1:
        verdict = "All rate the same"
        tone = "neutral"
    elif unclear:
        verdict = f"{leader} rates highest, but does not clearly beat {', '.join(unclear)}"
        tone = "neutral"
    else:
        verdict = f"{leader} rates highest, and clearly beats every other"
        tone = "good"
    verdict = "; ".join([verdict, *dict.fromkeys(doubts)])
    fails_a_guard = any(entrant.failures for entrant in evidence.entrants if entrant.name == leader)
    if fails_a_guard:
        verdict += "; it fails a guard"
    if judge_failed:
        verdict += "; the judge failed its gate, so trust none of this"
    if fails_a_guard or judge_failed:
        tone = "bad"
    notes = ["A policy that was promoted or picked on these same test prompts has a slight edge."]
    if evidence.entrants:
        notes.insert(0, f"Guards, suites, KL and alarms compare with the first policy, {evidence.entrants[0].name}.")
    return policy_page(
        evidence, title=f"{name}: policies compared", verdict=f"{verdict}. {word}", tone=tone, notes=notes
    )


def _clearly_wins(policy: str, match: Match) -> bool:
    """Whether the policy's lead in the match would pass a first attempt at promotion."""
    points = match.points if policy == match.a else [1 - point for point in match.points]
    return sign_test(points, match.families).p_value <= level_of(attempt=1)


def _pair_as_json(match: Match) -> dict[str, Any]:
    controlled = match.length_controlled
    return {
        "a": match.a,
        "b": match.b,
        "win_rate": match.win_rate.value,
        "interval": [match.win_rate.low, match.win_rate.high],
        "abstentions": match.merit.abstentions or None,
        "length_controlled_win_rate": controlled.value if controlled else None,
        "length_controlled_interval": [controlled.low, controlled.high] if controlled else None,
    }
