"""One round, from prompts to promotion, and the pieces that single stages share with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rlhf_core.console import say
from rlhf_core.defaults import EDITION, with_defaults_of
from rlhf_core.errors import WaitingForLabels
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.reward_evidence import RewardEvidence
from rlhf_core.hashing import digest
from rlhf_core.judges.settings import HoldoutJudge
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.ledger import WAITING, Ledger, Round
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.runs import Run, Runs
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.tasks.best_of import try_best_of
from rlhf_pipeline.tasks.collect import collect_preferences, collected_this_round
from rlhf_pipeline.tasks.finish import finish_round, report_policy
from rlhf_pipeline.tasks.forecast import Countdown, start_countdown
from rlhf_pipeline.tasks.gate import failures_at_gate, gate, report_reward
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.live import link_both_ways
from rlhf_pipeline.tasks.measure import measure_reward, stored_evidence
from rlhf_pipeline.tasks.optimize import optimize_policy
from rlhf_pipeline.tasks.plan import announce_hardware, check_fit
from rlhf_pipeline.tasks.policies import check_start, store_base
from rlhf_pipeline.tasks.preferences import gather_preferences, import_preferences
from rlhf_pipeline.tasks.promote import judge_candidate
from rlhf_pipeline.tasks.prompts import describe_split, require_prompts_for_rl, split_prompts
from rlhf_pipeline.tasks.revise import revise_answers
from rlhf_pipeline.tasks.reward import adopt_reward, train_gold_judge, train_reward
from rlhf_pipeline.tasks.sft import fine_tune, import_demonstrations

DEFAULTS_TAG = "rlhf.defaults"


def play_round(job: Job, fingerprint: str) -> Round:
    imported = import_preferences(job)
    basis = prepare(job, imported, for_training=True)
    check_start(job, basis)
    countdown = start_countdown(job, basis, imported)
    if job.recipe.collect:
        countdown.announce("collect")
        collected = collect_preferences(job, basis, basis.champion)
        if job.trial:
            job.trial.collected = [collected]
    preferences = gather(job, basis, imported)
    countdown.announce("train-reward")
    reward = make_reward(job, basis, preferences) if job.recipe.optimize.needs_reward else None
    candidate = train_candidate(job, basis, reward, preferences, countdown)
    countdown.announce("test")
    verdict = judge_candidate(job, basis, candidate.policy, reward, candidate.holdout)
    if job.trial and verdict.get("promoted"):
        verdict |= {"promoted": False, "outcome": "better"}
    findings = report_policy(job, verdict, candidate.best_of)
    return finish_round(job, verdict | findings | {"fingerprint": fingerprint})


@contextmanager
def open_round(recipe: Recipe, workspace: Workspace) -> Iterator[Job]:
    """The first round that is not finished, with its MLflow run open. For the flow that has the turn."""
    name, experiment = recipe.name, recipe.experiment or recipe.name
    number, runs = len(Ledger(workspace, name).finished()) + 1, Runs(workspace, name, experiment)
    key = digest("round", number)
    edition = _edition_of_defaults(Ledger(workspace, name), number, runs.find(key))
    tags = {"rlhf.round": str(number), DEFAULTS_TAG: str(edition)}
    with runs.open(key, f"{name} round {number}", tags) as run:
        say(f"\nRound {number}")
        if edition < EDITION:
            say("It began under an earlier release, and keeps that release's defaults. The next round gets today's.")
        link_both_ways(workspace, run, f"Round {number}")
        job = Job(workspace, name, experiment, number, run.id, with_defaults_of(edition, recipe), edition)
        try:
            yield job
        except WaitingForLabels as wait:
            job.ledger.record(number, outcome=WAITING, reason=str(wait))
            raise
        if any(entry.outcome == WAITING for entry in job.ledger.rounds()):
            job.ledger.record(number, outcome="open", reason=None)


def _edition_of_defaults(ledger: Ledger, number: int, run: Run | None) -> int:
    """The one with which the round began. One that stopped before its first entry in the ledger has only its run."""
    for entry in ledger.rounds():
        if entry.round == number:
            return entry.defaults
    return int(run.tag(DEFAULTS_TAG) or 1) if run else EDITION


@dataclass(frozen=True)
class Footing:
    """What a round has before any training."""

    prompts: str
    base: str
    demonstrations: list[str] | None  # None unless this round fine-tunes


def lay_footing(job: Job, imported: list[str], others: Sequence[str] = ()) -> Footing:
    announce_hardware(job)
    fine_tunes = job.recipe.sft is not None and not job.ledger.finished()
    demonstrations = import_demonstrations(job) if fine_tunes else None
    prompts = split_prompts(job, imported, [*collected_this_round(job), *others, *(demonstrations or ())])
    describe_split(job, prompts)
    return Footing(prompts, store_base(job), demonstrations)


def prepare(job: Job, imported: list[str], others: Sequence[str] = (), *, for_training: bool = False) -> Basis:
    recipe, footing, finished = job.recipe, lay_footing(job, imported, others), job.ledger.finished()
    prompts, base, original = footing.prompts, footing.base, finished[0].original if finished else None
    if for_training:
        require_prompts_for_rl(job, prompts)
        check_fit(job, prompts, base)
    if recipe.sft and footing.demonstrations is not None:
        revised = [revise_answers(job, prompts, base).demonstrations] if recipe.revise else []
        original = fine_tune(job, base, prompts, footing.demonstrations + imported * recipe.sft.chosen + revised)
    elif recipe.sft:
        say(f"`sft` belongs to a first round. The original stays {original}; to fine-tune again, use a new `name`.")
    original = original or base
    job.ledger.record(job.round, original=original, prompts=prompts, run_id=job.run_id, defaults=job.edition)
    champion = job.ledger.champion() or original
    start = champion if recipe.optimize.start == "champion" else original
    return Basis(prompts, original, champion, start, revised=champion if footing.demonstrations is None else base)


def gather(job: Job, basis: Basis, imported: list[str]) -> str | None:
    revised = [revise_answers(job, basis.prompts, basis.revised).preferences] if job.recipe.revise else []
    preferences = gather_preferences(job, imported + collected_this_round(job) + revised)
    job.ledger.record(job.round, preferences=preferences)
    return preferences


def make_reward(job: Job, basis: Basis, preferences: str | None) -> str | None:
    settings = job.recipe.reward
    if settings.existing:
        return adopt_reward(job, basis, settings.existing)
    return train_reward(job, basis, preferences) if settings.is_trained and (preferences or settings.steps) else None


def examine_reward(job: Job, basis: Basis, reward: str | None, preferences: str | None) -> RewardEvidence:
    """Measure it, and write its report. Best-of-n is part of that unless it is refused or gold is yet to be trained."""
    run_id = measure_reward(job, basis, reward, preferences)
    evidence = stored_evidence(job, run_id)
    accuracy = evidence.heldout.report.accuracy.value if evidence.heldout else None
    model = reward if reward and Reference.parse(reward).kind == "reward" else None
    job.ledger.record(
        job.round, reward=model, reward_accuracy=accuracy, reward_weaknesses=evidence.weaknesses, reward_run_id=run_id
    )
    refused = job.recipe.reward.gate.enabled and failures_at_gate(job, evidence)
    waits = refused or isinstance(job.recipe.gold_judge, HoldoutJudge)
    report_reward(job, evidence, [] if waits else try_best_of(job, basis, reward, None))
    return evidence


@dataclass(frozen=True)
class Candidate:
    policy: str
    holdout: str | None  # the judge, if one was trained to watch it
    best_of: list[BestOf]


def train_candidate(
    job: Job, basis: Basis, reward: str | None, preferences: str | None, countdown: Countdown | None = None
) -> Candidate:
    """DPO has no reward until it is trained. What faces the gate is then its implicit one."""
    direct = not job.recipe.optimize.needs_reward
    if not direct:
        gate(job, examine_reward(job, basis, reward, preferences))
    needs_judge = isinstance(job.recipe.gold_judge, HoldoutJudge)
    holdout = train_gold_judge(job, basis, preferences) if needs_judge and preferences else None
    best_of = [] if direct else try_best_of(job, basis, reward, holdout)
    if countdown:
        countdown.announce("optimize")
    policy = optimize_policy(job, basis, preferences if direct else reward, holdout)
    job.ledger.record(job.round, policy=policy)
    if direct:
        gate(job, examine_reward(job, basis, policy, preferences))
    return Candidate(policy, holdout, best_of)
