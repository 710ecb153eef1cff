"""Measuring a round's reward. The evidence is stored, so that a change to the gate's limits measures nothing again."""

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison, on_criterion
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.sources import reading_identity
from rlhf_core.data.splits import MEASURED, Split, in_turns
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.evaluation.probes import PROBED_ANSWERS, Sample, run_probes
from rlhf_core.evaluation.reward_evidence import Measurement, RewardEvidence, Votes, anchor_gaps, measure, step_accuracy
from rlhf_core.evaluation.reward_report import RewardReport, evaluate_scorer
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.model import ModelScorer
from rlhf_core.reward.ensemble import Ensemble
from rlhf_core.reward.process import ProcessModel
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import account_of, identify, load_machine, proxy_settings
from rlhf_pipeline.tasks.policies import probe
from rlhf_pipeline.tasks.preferences import load_comparisons, report_reading
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task
from rlhf_pipeline.tasks.unseen import training_of, unseen_votes

ANCHORS = 256


@stage_task
def measure_reward(job: Job, basis: Basis, reward: str | None, preferences: str | None) -> str:
    """The run that holds the evidence. `reward` is as for `proxy_settings`."""
    recipe, answers, scorer = job.recipe, probe(job, basis), proxy_settings(job, reward)
    proxy, benchmarks = identify(job.registry, scorer), recipe.reward.gate.benchmarks
    first = next((entry.preferences for entry in job.ledger.finished() if entry.preferences), preferences)
    inputs = {"reward": proxy.identity, "prompts": basis.prompts, "probed_on": basis.start}
    inputs |= {"preferences": preferences, "anchors": first} if preferences and first else {}
    inputs |= {f"benchmark_{name}": reading_identity(own) for name, own in benchmarks.items()}
    inputs |= {"steps": reading_identity(recipe.reward.steps)} if recipe.reward.steps else {}
    settings: dict[str, object] = {"seed": recipe.seed, "sampling": recipe.sampling.model_dump(mode="json")}
    # Nothing is optimised against DPO's implicit reward, and probing it takes two passes of the policy for each text.
    probed = recipe.optimize.needs_reward or bool(recipe.reward.gate.probes)
    settings |= {} if probed else {"probed": False}
    stage = Stage(job, "measure the reward", settings | {"precision": recipe.hardware.precision}, inputs)
    if run := stage.reusable_run():
        return run.id
    with stage.open() as work:
        account, reporter = account_of(job, proxy.identity), work.reporter
        judge = load_machine(job.registry, scorer, Hardware(recipe.hardware), raw=True, account=account)
        votes = _unseen(job, basis, reward, preferences, work)
        evidence = RewardEvidence(name=proxy.name, has_votes=votes is not None)
        if votes is not None:
            evidence.heldout, evidence.criteria = measure(judge, votes, reporter), _by_criterion(judge, votes)
        if preferences and first:
            evidence.anchor_gaps = anchor_gaps(judge, _anchors(job, basis, first))
        if recipe.reward.steps and isinstance(judge, ModelScorer) and isinstance(judge.model, ProcessModel):
            split = load_split(job.registry, basis.prompts)
            held = [own for own in read_solutions(recipe.reward.steps).records if split[own.prompt].side in MEASURED]
            evidence.has_steps = True
            evidence.steps = step_accuracy(judge.model, held, [split[own.prompt].family for own in held])
            reporter.say(f"  Step accuracy: {evidence.steps or 'not measurable'}, on {len(held):,} held-out solutions.")
        samples = [Sample(row, text, row.family) for row, text in zip(answers.prompts, answers.answers, strict=True)]
        if probed:
            evidence.probes = run_probes(judge, samples[:PROBED_ANSWERS], reporter)
        evidence.benchmarks = {
            name: _benchmark(job, basis, reward, judge, own, work) for name, own in benchmarks.items()
        }
        lines = [f"{evidence.heldout.report} {evidence.weakness}".strip()] if evidence.heldout else []
        lines = lines or [evidence.weakness] * bool(evidence.weakness)
        details = [f"On {name}: {report}" for name, report in evidence.criteria.items() if report]
        details += [
            f"On {name}: {own.bench.score:.1%}"
            + f", without {len(own.bench.missing)} of its subsets" * bool(own.bench.missing)
            for name, own in evidence.benchmarks.items()
        ]
        for line in [*lines, *details]:
            reporter.say(f"  {line}")
        reporter.metrics(evidence.metrics())
        work.run.store_result(evidence.model_dump(mode="json"))
    return work.run.id


def stored_evidence(job: Job, run_id: str) -> RewardEvidence:
    return RewardEvidence.model_validate(Run(job.workspace, run_id).result())


def _unseen(job: Job, basis: Basis, reward: str | None, preferences: str | None, work: OpenStage) -> Votes | None:
    """The round's votes that the reward did not learn from; with none, those held back from its own training."""
    origin, split = training_of(job.registry, reward), load_split(job.registry, basis.prompts)
    own = load_split(job.registry, origin.inputs["prompts"]) if origin else Split()
    if preferences is None:
        if origin is None or "preferences" not in origin.inputs:
            return None
        preferences, split = origin.inputs["preferences"], own
    elif reward and origin is None:
        work.reporter.say("  What it was trained on is not known. If on these votes, its accuracy flatters it.")
    tested = {row.prompt for row in load_split(job.registry, basis.prompts).pool("test")}
    unseen = [c for c in split.select(load_comparisons(job.registry, preferences), *MEASURED) if c.prompt not in tested]
    return _votes(split, [c for c in unseen if c.prompt not in own or own[c.prompt].side != "train"])


def _votes(split: Split, comparisons: list[Comparison]) -> Votes:
    return Votes(comparisons, [split[comparison.prompt].family for comparison in comparisons])


def _anchors(job: Job, basis: Basis, first: str) -> Votes:
    split = load_split(job.registry, basis.prompts)
    heldout = split.select(load_comparisons(job.registry, first), "heldout")
    return _votes(split, in_turns(heldout, lambda comparison: split[comparison.prompt].family, ANCHORS))


def _by_criterion(judge: Scorer | Comparer, votes: Votes) -> dict[str, RewardReport | None]:
    if not (isinstance(judge, ModelScorer) and isinstance(ensemble := judge.model, Ensemble)):
        return {}
    family = {comparison.prompt: own for comparison, own in zip(votes.comparisons, votes.families, strict=True)}
    return {
        name: evaluate_scorer(ModelScorer(ensemble.only(name), raw=True), own, [family[c.prompt] for c in own])
        for name in ensemble.manifest.blend.criteria
        for own in [on_criterion(votes.comparisons, name)]
    }


def _benchmark(
    job: Job, basis: Basis, reward: str | None, judge: Scorer | Comparer, source: PreferenceSource, work: OpenStage
) -> Measurement:
    reading = read_preferences(source)
    report_reading(work, reading)
    votes, note = unseen_votes(job.registry, reward, reading.records)
    if note:
        work.reporter.say(f"  {source.source}: {note}")
    tested = {row.prompt for row in load_split(job.registry, basis.prompts).pool("test")}
    if on_test_side := sum(comparison.prompt in tested for comparison in votes):
        work.reporter.say(f"  {source.source}: {on_test_side:,} comparisons on test prompts are left out.")
        votes = [comparison for comparison in votes if comparison.prompt not in tested]
    if (found := measure(judge, Votes.of(votes), work.reporter)) is None:
        raise InputError(f"No unseen pair in {source.source} has a winner. Remove it from `reward.gate.benchmarks`.")
    return found
