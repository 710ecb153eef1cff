"""Fresh preferences from the champion's answers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf_core.data.records import Comparison, PromptRow, with_criterion
from rlhf_core.data.splits import Split
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import RlhfError
from rlhf_core.hashing import digest, generator
from rlhf_core.judges.base import RankByScore, Request, Scorer
from rlhf_core.judges.settings import CollectSettings, ModelJudge
from rlhf_core.labelling.collection import Answering, Collector, prompts_to_collect, share_out
from rlhf_core.labelling.people import People
from rlhf_core.labelling.queue import item_key
from rlhf_core.labelling.selection import disagreement, most_worthwhile, proxy_gain
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Version
from rlhf_pipeline.tasks.allowance import allowance
from rlhf_pipeline.tasks.cache_keys import essentials
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, load_judge, load_scorer
from rlhf_pipeline.tasks.preferences import load_comparisons, publish_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task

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
    earlier = _smaller_batches(job, stage)
    shortfall = own.prompts - max((version.origin.settings["collect"]["prompts"] for version in earlier), default=0)
    if shortfall <= 0:
        return earlier[-1].ref
    with stage.open() as work:
        if dropped := [v.ref for v in _batches(job) if v.ref not in collected_this_round(job)]:
            work.reporter.say(f"  The judge has changed, so this round no longer uses {', '.join(dropped)}.")
        if own.prompts < recipe.collect.prompts:
            work.reporter.say(f"  `max_calls` covers {own.prompts:,} prompts, with {allowed.reserve:,} calls for gold.")
        loaded = load_judge(job, judge, Hardware(recipe.hardware), "collect", allowed.reserve)
        # The answers are kept apart from the stage, so that a change to the judge does not draw new ones.
        key = digest(job.round, sampling, inputs, own.model_dump(exclude={"judge"}))
        requests = _questions(job, basis, own, work, job.work / key[:16], policy, advisers)
        requests = _not_yet_asked(job, requests, earlier, shortfall)
        judging = Collector(own.responses, work.folder, work.reporter)
        if isinstance(loaded, People):
            comparisons = _from_people(loaded, judging, requests, version, load_split(job.registry, basis.prompts))
        else:
            comparer = RankByScore(loaded, judge.name) if isinstance(loaded, Scorer) else loaded
            comparisons = judging.judge(comparer, requests, version)
        if not comparisons:
            raise RlhfError(
                f"The judge {judge.name} gave no vote on any of {len(requests)} prompts. If its verdicts were "
                f"unreadable, raise `max_tokens` or use a stronger model. Replies: {job.workspace.judge_calls}."
            )
        return publish_comparisons(work, [with_criterion(c, own.criterion) for c in comparisons])


def _questions(
    job: Job,
    basis: Basis,
    settings: CollectSettings,
    work: OpenStage,
    folder: Path,
    policy: str,
    advisers: Sequence[str],
) -> list[Request]:
    """Held-out prompts are always taken at random, so that the gate measures on typical ones."""
    split, hardware = load_split(job.registry, basis.prompts), Hardware(job.recipe.hardware)
    wanted = share_out(split, settings.prompts)
    offered = wanted["train"] * (settings.oversample if advisers else 1)
    rows: list[PromptRow] = prompts_to_collect(split, "train", offered, job.round, job.recipe.seed)
    rows += prompts_to_collect(split, "heldout", wanted["heldout"], job.round, job.recipe.seed)
    source, sampling = resolve_model(job.registry, policy), job.recipe.sampling
    answering = Answering(
        source, sampling, rows, settings.responses, job.seed("collect"), folder, settings.balance_lengths
    )
    requests = work.across(answering)
    if not advisers:
        return requests
    candidates = requests[:offered]
    if settings.choose == "disagreement":
        committee = [load_scorer(job.registry, ModelJudge(model=ref), hardware, raw=True) for ref in advisers]
        worth = disagreement(candidates, committee)
    else:
        original = resolve_model(job.registry, basis.original)
        before = work.across(Answering(original, sampling, rows[:offered], 1, job.seed("gain"), folder))
        proxy = load_scorer(job.registry, ModelJudge(model=advisers[-1]), hardware)
        worth = proxy_gain(candidates, [request.responses[0] for request in before], proxy)
    return most_worthwhile(candidates, worth, wanted["train"]) + requests[offered:]


def _smaller_batches(job: Job, stage: Stage) -> list[Version]:
    """This round's batches that differ from the stage only in how many prompts they took."""

    def rest(settings: dict[str, Any]) -> Any:
        return essentials(settings | {"collect": settings["collect"] | {"prompts": None}})

    return [
        v for v in _batches(job) if (v.origin.inputs, rest(v.origin.settings)) == (stage.inputs, rest(stage.settings))
    ]


def _not_yet_asked(job: Job, requests: list[Request], earlier: Sequence[Version], count: int) -> list[Request]:
    """`count` of the requests: on prompts that `earlier` lacks, unless there are none."""
    asked = {c.prompt for version in earlier for c in load_comparisons(job.registry, version.ref)}
    new = [request for request in requests if request.prompt not in asked] or requests
    return [new[index] for index in sorted(generator(job.seed("more")).permutation(len(new))[:count])]


def _from_people(
    people: People, collector: Collector, requests: list[Request], version: str, split: Split
) -> list[Comparison]:
    """Votes given under the round's earlier settings are kept, and their prompts are not asked about again."""
    labelled, current = people.queue.labelled(people.batch), set(map(item_key, requests))
    seen = {c.prompt: c.texts for key, c in labelled.items() if key not in current}
    requests = [
        r if item_key(r) in labelled else replace(r, responses=seen.pop(r.prompt, r.responses)) for r in requests
    ]
    comparisons, current = collector.judge(people, requests, version), set(map(item_key, requests))
    labelled = people.queue.labelled(people.batch)
    return comparisons + [c for key, c in labelled.items() if key not in current and c.prompt in split]


def collected_this_round(job: Job) -> list[str]:
    """An open round keeps its votes when other settings change, unless the judge that gave them has changed.

    People's votes are kept even then: they cannot be had again.
    """
    if job.trial:
        return job.trial.collected  # with the open round's votes, or each other's, combinations would not be alike
    judges = {"people", job.recipe.collect and identify(job.registry, job.recipe.collect.judge).identity}
    return [version.ref for version in _batches(job) if version.origin.inputs["judge"] in judges]


def _batches(job: Job) -> list[Version]:
    stored = job.registry.versions(f"{job.name}+{PART}", "preferences")
    return [version for version in stored if version.origin.details["round"] == job.round and not job.trial]
