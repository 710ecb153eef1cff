"""Estimating the memory that each stage of a recipe needs, from its models' configurations alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.console import say
from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.launch import require_devices
from rlhf_core.errors import InputError
from rlhf_core.judges.settings import JudgeSettings, ModelJudge
from rlhf_core.recipe import Recipe
from rlhf_core.sizing import Shape, Sizer, available, shape_of
from rlhf_core.stages.gold import trains_gold_judge
from rlhf_core.stages.setup import Setup
from rlhf_core.stages.texts import characters_in

CHARACTERS_IN_A_TOKEN = 4
UNCERTAINTY = 1.25  # the factor by which the estimate may be off


@dataclass(frozen=True)
class Memory:
    stages: dict[str, dict[str, float]]  # for each stage, the bytes of each thing that it holds
    available: float  # the bytes that one process may use
    advice: list[str]  # the changes that would save memory
    sharers: int  # how many processes divide one device's memory

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.stages.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.available

    def __str__(self) -> str:
        shared = f" for each of {self.sharers} processes" if self.sharers > 1 else ""
        size = f"It needs about {self.peak / 1e9:.1f} GB, and there are {self.available / 1e9:.1f}{shared}."
        return size if self.fits else f"{size} Try: {'; '.join(self.advice)}."


def typical_prompt_tokens(recipe: Recipe, prompts: Sequence[PromptRow]) -> float:
    characters = fmean(map(characters_in, prompts))
    return min(recipe.policy.max_prompt_tokens, characters / CHARACTERS_IN_A_TOKEN)


def require_fit(memory: Memory) -> None:
    """Refuse a round that is over by more than the estimate may be off, and warn of one that is over by less."""
    if memory.peak > UNCERTAINTY * memory.available:
        raise InputError(f"The round will not fit. {memory} To try it all the same, raise `hardware.memory`.")
    if not memory.fits:
        say(f"Warning: the round may not fit. {memory}")


def estimate_memory(setup: Setup, policy: str, prompts: Sequence[PromptRow], *, first_round: bool) -> Memory:
    """Estimate the bytes that each stage holds, when `policy` is trained on these prompts.

    In a `first_round` the starting policy is the original one, which saves a frozen copy.
    """
    recipe = setup.recipe
    reward = recipe.reward
    sizer = Sizer(recipe, setup.hardware)
    (shape,) = _shapes(setup, policy, is_policy=True)
    _require_settings_fit_policy(recipe, shape)
    require_devices(recipe.hardware)
    prompt_tokens = typical_prompt_tokens(recipe, prompts)
    reward_base = _shapes(setup, reward.model)[0] if reward.model else shape

    def judge_bytes(judge: JudgeSettings | None) -> float:
        if judge is None:
            return 0
        if judge.is_trained_in_round:
            return sizer.frozen(_shapes(setup, judge.base_model)[0] if judge.base_model else reward_base)
        shapes = [part for model in judge.local_models for part in _shapes(setup, model.name, model.is_policy)]
        return sum(map(sizer.frozen, shapes))

    stages = {}
    if recipe.sft:
        stages["sft"] = sizer.fine_tuning(shape, prompt_tokens)
    if recipe.revise:
        reviser = [] if recipe.revise.base_url else _shapes(setup, recipe.revise.model, is_policy=True)
        stages["revise"] = sizer.answering(shape, prompt_tokens) | {"judge": sum(map(sizer.frozen, reviser))}
    if recipe.collect:
        stages["collect"] = sizer.answering(shape, prompt_tokens) | {"judge": judge_bytes(recipe.collect.judge)}

    proxy_bytes = judge_bytes(ModelJudge(model=reward.existing) if reward.existing else reward.judge)
    if reward.trains_a_model and (recipe.optimize.needs_reward or trains_gold_judge(recipe)):
        stages["train-reward"] = sizer.reward_training(reward_base, prompt_tokens + recipe.optimize.max_new_tokens)
    if reward.trains_a_model and recipe.optimize.needs_reward:
        members = reward.ensemble if reward.members == "models" else 1
        proxy_bytes = max(1, len(reward.criteria)) * members * sizer.frozen(reward_base)
    if reward.kind != "pairwise":
        judges = {
            "reward": proxy_bytes,
            "gold": judge_bytes(recipe.gold_judge),
            "bonus": judge_bytes(reward.bonus.judge if reward.bonus else None),
        }
        stages["optimize"] = sizer.optimizing(shape, judges, prompt_tokens, first_round=first_round)

    # Each GPU belongs to one process, and a host's memory is shared by all of its processes.
    sharers = 1 if setup.hardware.gpu else recipe.hardware.processes
    return Memory(
        stages=stages,
        available=available(setup.hardware) / sharers,
        advice=list(_advice(recipe, sharers)),
        sharers=sharers,
    )


def _shapes(setup: Setup, name: str, is_policy: bool = False) -> list[Shape]:
    """The model's shape, or that of each member of an ensemble."""
    return [shape_of(name, folder, policy=is_policy) for folder in setup.catalog.config_folders(name)]


def _require_settings_fit_policy(recipe: Recipe, policy: Shape) -> None:
    if recipe.optimize.max_new_tokens >= policy.context:
        raise InputError(f"The policy reads {policy.context} tokens. Lower `optimize.max_new_tokens` below that.")
    frozen = recipe.optimize.frozen_layers or 0
    if frozen >= policy.layers:
        raise InputError(f"`optimize.frozen_layers` is {frozen}, and the model has {policy.layers} layers. Lower it.")


def _advice(recipe: Recipe, sharers: int) -> Iterator[str]:
    """The changes that would save memory, with the largest saving first."""
    if sharers > 1:
        yield "fewer `hardware.processes`"
    if not recipe.optimize.lora:
        yield "`optimize.lora: {}`"
    if recipe.optimize.has_separate_critic:
        yield "`optimize.critic.kind: shared`"
    if recipe.reward.trains_a_model and not recipe.reward.lora:
        yield "`reward.lora: {}` or a smaller `reward.model`"
    if not recipe.hardware.gradient_checkpointing:
        yield "`hardware.gradient_checkpointing: true`"
    if recipe.hardware.world_size > 1 and recipe.hardware.strategy != "fsdp":
        yield "`hardware.strategy: fsdp`"
    yield "lower `hardware.micro_batch_tokens` and `hardware.sampling_rows`"
    yield "a smaller policy"
