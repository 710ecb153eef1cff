"""Setting up a test of policies from a recipe: gold, the suites and the retention text."""

from collections.abc import Sequence
from itertools import accumulate

from pydantic import TypeAdapter

from rlhf_core.atomic import atomic_path
from rlhf_core.console import say
from rlhf_core.data.prompts import read_prompts, read_texts
from rlhf_core.data.records import PromptRow, as_messages
from rlhf_core.data.rows import Reading
from rlhf_core.data.sources import reading_identity
from rlhf_core.data.splits import Split, SplitPrompt, held_back, trained_on
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.evaluation.contest import Contest, Entry
from rlhf_core.evaluation.gold import Examiner
from rlhf_core.generation.policy import MOST_CHARACTERS_IN_A_TOKEN, Policy
from rlhf_core.judges.settings import Scoring
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.judges import Judge, identify, job_scorer, load_judge
from rlhf_pipeline.tasks.stage import OpenStage


def guard_inputs(registry: Registry, recipe: Recipe) -> dict[str, str]:
    gold = recipe.gold
    inputs = {"retention": reading_identity(gold.retention)} if gold.retention else {}
    for name, suite in gold.suites.items():
        inputs |= {f"suite_{name}": reading_identity(suite), f"judge_{name}": identify(registry, suite.judge).identity}
    return inputs


def suite_prompts(recipe: Recipe, name: str, split: Split) -> list[PromptRow]:
    """Without those that are trained on."""
    suite = recipe.gold.suites[name]
    rows = _rows(read_prompts(suite))
    unseen = [row for row, seen in zip(rows, trained_on(split, rows, recipe.split.similarity), strict=True) if not seen]
    if not unseen:
        raise InputError(f"Every prompt of the suite {name} is a training prompt. Give it prompts of its own.")
    if len(unseen) < len(rows):
        say(f"  The suite {name} leaves out {len(rows) - len(unseen):,} prompt(s) that are trained on.")
    return unseen[: suite.prompts]


def ptx_corpus(recipe: Recipe, split: Split) -> list[PromptRow]:
    """As much as will be read, less the rows that are of one family with a prompt held back from training."""
    if (own := recipe.optimize.ptx) is None:
        return []
    if recipe.gold.retention and reading_identity(own) == reading_identity(recipe.gold.retention):
        raise InputError("`optimize.ptx` trains on the text that `gold.retention` tests. Give one of them another.")
    rows = _rows(read_texts(own))
    ends = accumulate(sum(len(message.content) for message in as_messages(row.prompt)) for row in rows)
    rows = rows[: 1 + sum(end < MOST_CHARACTERS_IN_A_TOKEN * own.max_tokens for end in ends)]
    return [row for row, held in zip(rows, held_back(split, rows, recipe.split.similarity), strict=True) if not held]


def retention_text(recipe: Recipe) -> list[PromptRow]:
    return _rows(read_texts(recipe.gold.retention)) if recipe.gold.retention else []


def _rows(reading: Reading[PromptRow]) -> list[PromptRow]:
    for remark in reading.remarks():
        say(f"  {reading.source}: {remark}")
    return reading.records


def load_policy(job: Job, model: str, hardware: Hardware) -> Policy:
    return Policy.load(resolve_model(job.registry, model), job.recipe.sampling, hardware)


def open_contest(
    job: Job,
    split: Split,
    prompts: Sequence[SplitPrompt],
    gold: Judge,
    proxy: Scoring | None,
    baseline: str,
) -> Contest:
    recipe, hardware = job.recipe, Hardware(job.recipe.hardware)
    judge = load_judge(job, gold, hardware, "gold")
    original = load_policy(job, baseline, hardware)
    examiner = Examiner(prompts, judge, original, recipe.gold.guards, recipe.optimize.max_kl)
    suites = {
        name: (suite_prompts(recipe, name, split), job_scorer(job, suite.judge, hardware))
        for name, suite in recipe.gold.suites.items()
    }
    scorer = job_scorer(job, proxy, hardware) if proxy else None
    return Contest(examiner, recipe.gold, dict(suites), retention_text(recipe), scorer, job.seed("suites"))


def enter(job: Job, contest: Contest, role: str, model: str | None, work: OpenStage) -> Entry:
    """Saved, so that after a wait for labels the votes meet the very answers that they were given on."""
    path, form, policy = work.folder / f"{role}-1.json", TypeAdapter(Entry), contest.examiner.original
    if not path.exists():
        if model is not None:
            policy = load_policy(job, model, policy.hardware)
        # A sweep draws other answers than the round that follows it, which would otherwise inherit its luck.
        purpose = f"sweep's test {role}" if job.trial else f"test {role}"
        entry = contest.enter(policy, job.seed(purpose), work.reporter, role.capitalize())
        with atomic_path(path) as draft:
            draft.write_bytes(form.dump_json(entry))
    return form.validate_json(path.read_bytes())
