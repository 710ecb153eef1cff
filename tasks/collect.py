"""Fresh preferences from the champion's answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits import Split
from rlhf_core.errors import RlhfError
from rlhf_core.hashing import digest
from rlhf_core.judges.base import RankByScore, Request, Scorer
from rlhf_core.judges.collection import Collector, prompts_to_collect, share_out
from rlhf_core.judges.people import People
from rlhf_core.judges.queue import item_key
from rlhf_core.judges.selection import disagreement, most_worthwhile, proxy_gain
from rlhf_core.judges.settings import CollectSettings, ModelJudge
from rlhf_core.models.hardware import Hardware
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.tasks.allowance import allowance
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, load_judge, load_scorer
from rlhf_pipeline.tasks.policies import load_policy
from rlhf_pipeline.tasks.preferences import publish_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import Stage, stage_task

PART = "collected"
COMMITTEE = 3


@stage_task
def collect_preferences(job: Job, basis: Basis, policy: str) -> str:
    recipe, allowed = job.recipe, allowance(job, basis)
    assert recipe.collect is not None
    own = recipe.collect.model_copy(update={"prompts": allowed.prompts})
    judge, version = identify(job.registry, own.judge), resolve_model(job.registry, policy).identity
    advisers = [entry.reward for entry in job.ledger.finished() if entry.reward and own.choose != "random"][-COMMITTEE:]
    sampling = {"seed": recipe.seed, "sampling": recipe.sampling.model_dump(mode="json")}
    inputs = {"policy": version, "prompts": basis.prompts} | {f"adviser_{n}": ref for n, ref in enumerate(advisers, 1)}
    settings = {"collect": own.model_dump(mode="json"), **sampling}
    stage = Stage(job, "collect", settings, inputs | {"judge": judge.identity}, "preferences", PART)
    if ref := stage.reusable():
        return ref
    with stage.open() as work:
        if own.prompts < recipe.collect.prompts:
            work.reporter.say(f"  `max_calls` covers {own.prompts:,} prompts, with {allowed.reserve:,} calls for gold.")
        hardware, split = Hardware(recipe.hardware), load_split(job.registry, basis.prompts)
        loaded = load_judge(job, judge, hardware, "collect", allowed.reserve)
        # The answers are kept apart from the stage, so that a change to the judge does not draw new ones.
        kept = (
            job.workspace.work(job.name) / digest(job.round, sampling, inputs, own.model_dump(exclude={"judge"}))[:16]
        )
        requests = _questions(job, basis, own, Collector(own.responses, kept, work.reporter), policy, advisers)
        comparer = RankByScore(loaded, judge.name) if isinstance(loaded, Scorer) else loaded
        comparisons = Collector(own.responses, work.folder, work.reporter).judge(comparer, requests, version)
        if isinstance(loaded, People):
            comparisons += _labelled_before_a_change(loaded, requests, split)
        if not comparisons:
            raise RlhfError(
                f"The judge {judge.name} gave no vote on any of {len(requests)} prompts. If its verdicts were "
                f"unreadable, raise `max_tokens` or use a stronger model. Replies: {job.workspace.judge_calls}."
            )
        return publish_comparisons(work, comparisons)


def _questions(
    job: Job, basis: Basis, settings: CollectSettings, collector: Collector, policy: str, advisers: Sequence[str]
) -> list[Request]:
    """Held-out prompts are always taken at random, so that the gate measures on typical ones."""
    split, hardware = load_split(job.registry, basis.prompts), Hardware(job.recipe.hardware)
    wanted = share_out(split, settings.prompts)
    offered = wanted["train"] * (settings.oversample if advisers else 1)
    rows: list[PromptRow] = prompts_to_collect(split, "train", offered, job.round, job.recipe.seed)
    rows += prompts_to_collect(split, "heldout", wanted["heldout"], job.round, job.recipe.seed)
    load = cache(lambda name: load_policy(job, name, hardware))
    requests = collector.answer(
        lambda: load(policy), rows, job.seed("collect"), balance_lengths=settings.balance_lengths
    )
    if not advisers:
        return requests
    candidates = requests[:offered]
    if settings.choose == "disagreement":
        committee = [load_scorer(job.registry, ModelJudge(model=ref), hardware, raw=True) for ref in advisers]
        worth = disagreement(candidates, committee)
    else:
        before = replace(collector, responses=1).answer(lambda: load(basis.original), rows[:offered], job.seed("gain"))
        proxy = load_scorer(job.registry, ModelJudge(model=advisers[-1]), hardware)
        worth = proxy_gain(candidates, [request.responses[0] for request in before], proxy)
    return most_worthwhile(candidates, worth, wanted["train"]) + requests[offered:]


def _labelled_before_a_change(people: People, requests: Sequence[Request], split: Split) -> list[Comparison]:
    """Votes on items that this round queued under earlier settings."""
    current = set(map(item_key, requests))
    return [c for key, c in people.queue.labelled(people.batch).items() if key not in current and c.prompt in split]


def collected_this_round(job: Job) -> list[str]:
    """An open round keeps its votes when other settings change, unless the judge that gave them has changed.

    People's votes are kept even then: they cannot be had again.
    """
    judges = {"people", job.recipe.collect and identify(job.registry, job.recipe.collect.judge).identity}
    return [
        version.ref
        for version in job.registry.versions(f"{job.name}+{PART}", "preferences")
        if version.origin.details["round"] == job.round and version.origin.inputs["judge"] in judges
    ]
