"""Having a second judge, usually people, confirm that a candidate which gold has passed beats the champion."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlhf_core.data.records import Comparison, Vote
from rlhf_core.data.splits.sides import Split, SplitPrompt, across_families
from rlhf_core.data.transcripts import Answer, as_response
from rlhf_core.errors import RlhfError
from rlhf_core.evaluation.gold import judged_win_rate
from rlhf_core.evaluation.pairing import shares_won, votes_on
from rlhf_core.evaluation.policy_evidence import Confirmation
from rlhf_core.evaluation.promotion import CONFIRMING_LOOKS, Look, position_after, run_confirming_test
from rlhf_core.evaluation.rewards.audit import JudgeAudit, audit_judge
from rlhf_core.evaluation.rewards.outcomes import judge_comparisons
from rlhf_core.judges.base import RankByScore, Request, Scorer
from rlhf_core.judges.kind import Judge
from rlhf_core.rounds.contenders import in_round
from rlhf_core.rounds.rivals import saved_answers
from rlhf_core.rounds.setup import RoundPolicies, Setup, Workdir
from rlhf_core.runtime.atomic import atomic_path


@dataclass(frozen=True)
class ConfirmInput:
    candidate: str
    policies: RoundPolicies
    judge: Judge  # that of `gold.confirm`
    gold: Judge
    split: Split
    pool: Sequence[SplitPrompt]  # the test prompts that no model of the round has seen
    position: int  # the split's prompts before this index have been used, by gold's test too
    attempt: int  # which of this champion's challengers to reach this stage it is, counted from 1


def confirm_candidate(setup: Setup, given: ConfirmInput, workdir: Workdir) -> Confirmation:
    """Ask about fresh pairs until the result is clear. Raises WaitingForLabels while people have a look to finish."""
    spent = {row.family for row in given.split.prompts[: given.position]}
    prompts = _choose_prompts(given.pool, spent, workdir)
    loaded = setup.load_judge(given.judge)
    judge = RankByScore(loaded, given.judge.name) if isinstance(loaded, Scorer) else loaded
    requests: list[Request] = []
    votes: list[tuple[Vote, ...]] = []
    shares: list[float | None] = []

    def judge_first(count: int) -> Look:
        done = len(requests)
        if done:
            workdir.reporter.say(f"  Unclear after {done:,} pairs. Going on to {count:,}.")
        requests.extend(_fresh_pairs(setup, given, prompts[done:count], done, workdir))
        votes.extend(votes_on(judge, requests[done:], workdir.reporter))
        shares.extend(shares_won(requests[done:], votes[done:]))
        return Look(shares)

    test = run_confirming_test(prompts, given.attempt, judge_first)
    used = prompts[: len(requests)]
    families = [row.family for row in used]
    confirmation = Confirmation(
        judge=given.judge.name,
        test=test,
        win_rate=judged_win_rate(shares, families),
        reused_prompts=sum(family in spent for family in families),
        position=position_after(given.split, used, given.position),
        audit=_audit_gold(setup, given, requests, votes, families, workdir),
    )
    workdir.reporter.metrics(_metrics(confirmation))
    return confirmation


def _choose_prompts(pool: Sequence[SplitPrompt], spent: set[str], workdir: Workdir) -> list[SplitPrompt]:
    """Prompts that no test has used, and then others. The choice is saved, so that a changed test wastes no vote."""
    path = workdir.folder / "prompts-1.json"
    if not path.exists():
        most = CONFIRMING_LOOKS[-1]
        fresh = across_families([row for row in pool if row.family not in spent], most)
        used_before = across_families([row for row in pool if row.family in spent], most - len(fresh))
        index_of = {id(row): index for index, row in enumerate(pool)}
        with atomic_path(path) as draft:
            draft.write_text(json.dumps([index_of[id(row)] for row in fresh + used_before]))
    return [pool[index] for index in json.loads(path.read_text())]


def _fresh_pairs(
    setup: Setup, given: ConfirmInput, rows: Sequence[SplitPrompt], done: int, workdir: Workdir
) -> list[Request]:
    """The candidate's new answer and the champion's to each prompt of one look, which follows `done` prompts."""

    def answers(role: str, model: str) -> dict[int, Answer]:
        contender = in_round(setup, given.policies, model)
        work = partial(contender.answer, rows, setup.seed(f"confirm {role} {done}"))
        path = workdir.folder / f"{role} after {done}-1.json"
        return saved_answers(
            path, lambda: setup.run_sharded(work, workdir, environment=setup.load_environment(for_gold=True))
        )

    candidate = answers("candidate", given.candidate)
    champion = answers("champion", given.policies.champion)
    return [Request.of(row.prompt, (candidate[index], champion[index]), row.extra) for index, row in enumerate(rows)]


def _audit_gold(
    setup: Setup,
    given: ConfirmInput,
    requests: Sequence[Request],
    votes: Sequence[tuple[Vote, ...]],
    families: Sequence[str],
    workdir: Workdir,
) -> JudgeAudit | None:
    """Have gold judge the pairs that people have, and compare. The decision does not wait on a gold that cannot."""
    if not given.judge.settings.asks_people:
        return None
    models = given.candidate, given.policies.champion
    voted = [index for index, own in enumerate(votes) if own]
    comparisons = []
    for index in voted:
        responses = tuple(map(as_response, requests[index].answers, models))
        comparisons.append(Comparison(requests[index].prompt, responses, votes[index], requests[index].row))
    try:
        verdicts = judge_comparisons(setup.load_judge(given.gold), comparisons, workdir.reporter)
    except RlhfError as error:
        workdir.reporter.say(f"  Gold is not checked against these votes: {error}")
        return None
    return audit_judge(comparisons, verdicts.votes, [families[index] for index in voted])


def _metrics(confirmation: Confirmation) -> dict[str, float]:
    signs = confirmation.test.signs
    values = {"win_rate": confirmation.win_rate.value, "p_value": signs.p_value, "prompts": signs.prompts}
    if confirmation.audit:
        values["agreement"] = confirmation.audit.agreement.value
    return {f"gold/confirm_{name}": value for name, value in values.items()}
