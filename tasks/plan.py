"""Checking, sizing and timing a recipe without loading any weights."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf_core.console import say
from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.prompts import read_prompts, read_texts
from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.splits import Split, extend_split
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.launch import require_devices
from rlhf_core.errors import InputError
from rlhf_core.judges.function import load_function
from rlhf_core.judges.llm.judge import calls_for
from rlhf_core.judges.settings import (
    CritiqueJudge,
    FunctionJudge,
    HoldoutJudge,
    HumanJudge,
    ImplicitJudge,
    LanguageModel,
    LLMJudge,
    ModelJudge,
)
from rlhf_core.models.source import remote_code
from rlhf_core.recipe import ONLY_COMPARES, Recipe
from rlhf_core.sizing import Shape, Sizer, available, shape_of
from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.models import config_folders
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.tasks.compatibility import require_checkable, require_workable
from rlhf_pipeline.tasks.forecast import time_stages, typical_prompt_tokens, workload
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.preferences import imported_by_hand, load_comparisons
from rlhf_pipeline.tasks.prompts import load_split, shortages
from rlhf_pipeline.tasks.sft import load_demonstrations
from rlhf_pipeline.tasks.stage import stage_task

UNCERTAINTY = 1.25


@dataclass(frozen=True)
class Memory:
    stages: dict[str, dict[str, float]]
    available: float
    advice: list[str]
    sharers: int  # processes, each of which has `available`

    @property
    def peak(self) -> float:
        return max(sum(roles.values()) for roles in self.stages.values())

    def __str__(self) -> str:
        each = f" for each of {self.sharers} processes" if self.sharers > 1 else ""
        size = f"It needs about {self.peak / 1e9:.1f} GB, and there are {self.available / 1e9:.1f}{each}."
        return f"{size} Try: {'; '.join(self.advice)}." if self.peak > self.available else size


def make_plan(workspace: Workspace, recipe: Recipe) -> dict[str, Any]:
    """It stores nothing."""
    registry = Registry(workspace)
    if recipe.reward.kind != "pairwise":
        require_workable(registry, recipe)
    votes: list[Comparison] = []
    for source in recipe.preferences.sources:
        own = is_reference(source.source)
        votes += load_comparisons(registry, source.source) if own else read_preferences(source).records
    votes += [c for ref in imported_by_hand(registry, recipe.name) for c in load_comparisons(registry, ref)]
    for benchmark in recipe.reward.gate.benchmarks.values():
        read_preferences(benchmark)
    for suite in recipe.gold.suites.values():
        read_prompts(suite)
    for text in filter(None, [recipe.gold.retention, recipe.optimize.ptx]):
        read_texts(text)
    others: list[PromptRow] = [*read_solutions(recipe.reward.steps).records] if recipe.reward.steps else []
    for shown in recipe.sft.sources if recipe.sft else ():
        own = is_reference(shown.source)
        others += load_demonstrations(registry, shown.source) if own else read_demonstrations(shown).records
    for judge in recipe.judges.values():
        if isinstance(judge, FunctionJudge):
            load_function(judge.function)
    voted = [PromptRow(c.prompt, c.extra) for c in votes]
    pool = read_prompts(recipe.prompts).records if recipe.prompts else voted
    require_checkable(recipe, pool)
    split = extend_split(Split(), pool, voted + others, recipe.split, recipe.split_seed)
    only_one = recipe.rounds == 1 and not recipe.schedule and not Ledger(workspace, recipe.name).finished()
    with remote_code(trusted=recipe.trust_remote_code):
        memory = estimate_memory(registry, recipe, recipe.policy.model, pool, first_round=only_one)
        demonstrations = len(others) if recipe.sft else 0
        work = workload(recipe, split, recipe.optimize.max_new_tokens, len(votes), demonstrations, 2 if only_one else 3)
        fits = memory.peak <= memory.available
        seconds = time_stages(registry, recipe, recipe.policy.model, work) if fits else {}
    return {
        "comparisons": len(votes),
        "prompts": dict(Counter(row.side for row in split.prompts)),
        "memory": memory.stages,
        "peak": memory.peak,
        "available": memory.available,
        "fits": fits,
        "seconds": seconds,
        "device": str(Hardware(recipe.hardware)),
        "verdict": str(memory),
        "judge_calls": dict(_judge_calls(recipe, split)),
        "notes": [*_notes(recipe), *shortages(recipe, split)],
    }


def _notes(recipe: Recipe) -> Iterator[str]:
    if recipe.reward.kind == "pairwise":
        yield f"This recipe is for `rlhf train-reward` alone: `rlhf run` refuses it. {ONLY_COMPARES}"
    elif recipe.gold_judge is None:
        yield "There is no `gold.judge`, so nothing will be promoted."
    if not recipe.optimize.needs_reward and recipe.optimize.kl.model_fields_set & {"beta", "target"}:
        yield "`dpo` is held by `optimize.dpo.beta`, and ignores `optimize.kl.beta` and `optimize.kl.target`."


def announce_hardware(job: Job) -> None:
    hardware = Hardware(job.recipe.hardware)
    say(f"Device: {hardware}.")
    if job.run_id:
        Run(job.workspace, job.run_id).tags({"rlhf.device": str(hardware)})


@stage_task
def check_fit(job: Job, prompts: str, policy: str) -> None:
    """Refuses only what is over by more than the estimate may be off."""
    pool = load_split(job.registry, prompts).pool("train")
    first = job.recipe.optimize.start == "original" or job.ledger.champion() in (
        None,
        *(e.original for e in job.ledger.rounds()),
    )
    memory = estimate_memory(job.registry, job.recipe, policy, pool, first_round=first)
    if memory.peak > UNCERTAINTY * memory.available:
        raise InputError(f"The round will not fit. {memory} To try it all the same, raise `hardware.memory`.")
    if memory.peak > memory.available:
        say(f"Warning: the round may not fit. {memory}")


def estimate_memory(
    registry: Registry, recipe: Recipe, policy: str, prompts: Sequence[PromptRow], *, first_round: bool
) -> Memory:
    hardware, reward, gold = Hardware(recipe.hardware), recipe.reward, recipe.gold_judge
    sizer, shapes = Sizer(recipe, hardware), partial(_shapes, registry)
    (own,) = shapes(policy, policy=True)
    if recipe.optimize.max_new_tokens >= own.context:
        raise InputError(f"The policy reads {own.context} tokens. Lower `optimize.max_new_tokens` below that.")
    if (frozen_layers := recipe.optimize.frozen_layers or 0) >= own.layers:
        raise InputError(
            f"`optimize.frozen_layers` is {frozen_layers}, and the model has {own.layers} layers. Lower it."
        )
    require_devices(recipe.hardware)
    prompt_tokens = typical_prompt_tokens(recipe, prompts)
    base = shapes(reward.model)[0] if reward.model else own

    def frozen(judge: object) -> float:
        if isinstance(judge, HoldoutJudge):
            return sizer.frozen(shapes(judge.model)[0] if judge.model else base)
        local = isinstance(judge, ModelJudge | ImplicitJudge) or (
            isinstance(judge, LanguageModel) and not judge.base_url
        )
        found = shapes(getattr(judge, "model", ""), policy=not isinstance(judge, ModelJudge)) if local else []
        return sum(map(sizer.frozen, found)) * (2 if isinstance(judge, ImplicitJudge) else 1)

    stages, models = {}, max(1, len(reward.criteria)) * (reward.ensemble if reward.members == "models" else 1)
    proxy = frozen(ModelJudge(model=reward.existing) if reward.existing else reward.judge)
    if recipe.sft:
        stages["sft"] = sizer.fine_tuning(own, prompt_tokens)
    for name, judge in {"revise": recipe.revise, "collect": recipe.collect and recipe.collect.judge}.items():
        if judge:
            stages[name] = sizer.answering(own, prompt_tokens) | {"judge": frozen(judge)}
    if reward.is_trained and (recipe.optimize.needs_reward or isinstance(gold, HoldoutJudge)):
        stages["train-reward"] = sizer.reward_training(base, prompt_tokens + recipe.optimize.max_new_tokens)
        proxy = models * sizer.frozen(base) * recipe.optimize.needs_reward
    others = {"reward": proxy, "gold": frozen(gold), "bonus": frozen(reward.bonus and reward.bonus.judge)}
    if reward.kind != "pairwise":
        stages["optimize"] = sizer.optimizing(own, others, prompt_tokens, first_round=first_round)
    # Each GPU is one process's own, and a host's memory is shared.
    sharers = 1 if hardware.gpu else recipe.hardware.processes
    return Memory(stages, available(hardware) / sharers, list(_advice(recipe, sharers)), sharers)


def _shapes(registry: Registry, name: str, *, policy: bool = False) -> list[Shape]:
    """An ensemble has several."""
    return [shape_of(name, folder, policy=policy) for folder in config_folders(registry, name)]


def _advice(recipe: Recipe, sharers: int) -> Iterator[str]:
    """What saves most comes first."""
    if sharers > 1:
        yield "fewer `hardware.processes`"
    if not recipe.optimize.lora:
        yield "`optimize.lora: {}`"
    if recipe.optimize.has_separate_critic:
        yield "`optimize.critic.kind: shared`"
    if recipe.reward.is_trained and not recipe.reward.lora:
        yield "`reward.lora: {}` or a smaller `reward.model`"
    if not recipe.hardware.gradient_checkpointing:
        yield "`hardware.gradient_checkpointing: true`"
    if recipe.hardware.world_size > 1 and recipe.hardware.strategy != "fsdp":
        yield "`hardware.strategy: fsdp`"
    yield "lower `hardware.micro_batch_tokens` and `hardware.sampling_rows`"
    yield "a smaller policy"


def _judge_calls(recipe: Recipe, split: Split) -> Iterator[tuple[str, dict[str, Any]]]:
    """At most, in a round whose champion is not the original."""
    collect, gold, steps = recipe.collect, recipe.gold_judge, recipe.optimize.steps
    if collect:
        yield "collect", _cost(collect.judge, collect.prompts, collect.responses, collect.prompts * collect.responses)
    if recipe.revise:
        yield "revise", {"count": 2 * recipe.revise.revisions * recipe.revise.prompts, "unit": "calls"}
    for name, judge in {"reward": recipe.reward.judge, "bonus": recipe.scorers.get("reward.bonus.judge")}.items():
        if judge:
            yield name, _cost(judge, 0, 0, steps * recipe.optimize.batch_size)
    for name, suite in recipe.gold.suites.items():
        yield f"suite {name}", _cost(suite.judge, 0, 0, 3 * suite.prompts)
    if gold:
        validation = min(len(split.pool("validation")), recipe.gold.validation_prompts or recipe.gold.prompts)
        evaluations = 0 if isinstance(gold, HumanJudge) else -(-steps // recipe.gold.every) + 1
        tested = min(len(split.pool("test")), recipe.most_test_prompts)
        yield "gold", _cost(gold, evaluations * validation + 2 * tested, 2, (evaluations + 1) * validation + 3 * tested)


def _cost(judge: object, comparisons: int, responses: int, answers: int) -> dict[str, Any]:
    if isinstance(judge, LLMJudge):
        return {"count": comparisons * calls_for(judge, responses), "unit": "calls"}
    if isinstance(judge, HumanJudge):
        return {"count": comparisons * judge.votes, "unit": "votes by people"}
    if isinstance(judge, CritiqueJudge):
        return {"count": answers * judge.samples, "unit": "calls"}
    return {"count": answers, "unit": "answers scored"}
