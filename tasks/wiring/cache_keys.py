"""Which settings and identities decide whether a stage's earlier result can be used again."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.settings import GENERATORS
from rlhf_core.environments.environment import environment_identity
from rlhf_core.evaluation.rival_settings import AnyRival
from rlhf_core.judges.registry import identify_judge
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.plugins import is_target
from rlhf_core.recipe import Recipe
from rlhf_core.recipe.round_settings import RoundSettings
from rlhf_core.rounds.rivals import rival_identity
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.tasks.wiring.context import RoundContext

FURTHER_TESTS = ("suites", "retention", "benchmarks", "rivals")  # the keys of `gold` that add to the test
# Where something lies is left out of keys: a stage's inputs say what it is, so moving a folder reruns nothing.
_LOCATIONS = frozenset({"model", "function", "source", "sources", "from", "include_path"})
# So are settings that change no result.
_OPERATIONAL = frozenset({"api_key_env", "concurrency", "timeout", "retries", "max_calls", "checkpoint_every"})
# Inside these the keys are the user's own words, which may be any of the above and must all count.
NAMED_SECTIONS = frozenset({"suites", "benchmarks", "rivals", "criteria", "parts"})
USERS_DATA = frozenset(
    {
        "schema",
        "columns",
        "winner_values",
        "slices",
        "min_parts",
        "probes",
        "options",
        "extra_body",
        "chat_template_kwargs",
        "exclude",
        "dropped_rows",
        "where",
    }
)


def essentials(settings: Any, of_round: RoundSettings | None = None) -> Any:
    """Settings as plain data, without those that have no bearing on a result. A migrated round has its own spelling."""
    if not isinstance(settings, dict):
        return settings
    if is_target(str(settings.get("kind"))):
        return {}  # a plug-in judge, whose identity holds its source and all its settings
    absent = of_round.keyed_as_absent.items() if of_round else ()
    null = of_round.keyed_as_null.items() if of_round else ()
    kept: dict[str, Any] = {}
    for key, value in settings.items():
        locates_a_plugin = key == "algorithm" and is_target(value)
        if key in _LOCATIONS or key in _OPERATIONAL or (key, value) in absent or locates_a_plugin:
            continue
        if (key, value) in null:
            kept[key] = None
        elif key in USERS_DATA:
            kept[key] = value
        elif key in NAMED_SECTIONS and isinstance(value, dict):
            kept[key] = {name: essentials(section, of_round) for name, section in value.items()}
        else:
            kept[key] = essentials(value, of_round)
    return kept


def sampling_settings(context: RoundContext) -> dict[str, Any]:
    """The settings that decide which answers a policy samples, as in training."""
    sampling = context.setup.sampling.model_dump(mode="json", exclude={"serving"})
    return {"seed": context.recipe.seed, "sampling": sampling} | playing_settings(context)


def playing_settings(context: RoundContext) -> dict[str, Any]:
    """What decides a policy's episodes besides the policy: the generator, and the environment of training."""
    return generator_settings(context.recipe) | environment_settings(context.setup.catalog, context.recipe)


def environment_settings(catalog: ModelCatalog, recipe: Recipe, *, for_gold: bool = False) -> dict[str, Any]:
    """The identity of the environment, or of gold's. Empty if there is none."""
    settings = recipe.gold_environment if for_gold else recipe.environment
    key = "gold_environment" if for_gold else "environment"
    return {key: environment_identity(settings, catalog)} if settings else {}


def generator_settings(recipe: Recipe) -> dict[str, Any]:
    """The identity of a plug-in generator. Empty for the built-in one."""
    name = recipe.hardware.generator
    return {"generator": GENERATORS.load(name).identity} if is_target(name) else {}


def gold_test_settings(recipe: Recipe) -> dict[str, Any]:
    """The keys of `gold` that bear on a test or a comparison. A rival counts by its identity, among the inputs."""
    keys = {"prompts", "allow_longer", "guards", "suites", "retention"}
    return recipe.gold.model_dump(mode="json", include=keys | ({"benchmarks"} if recipe.gold.benchmarks else set()))


def rival_inputs(catalog: ModelCatalog, rivals: Mapping[str, AnyRival]) -> dict[str, str]:
    return {f"rival_{name}": rival_identity(rival, catalog) for name, rival in rivals.items()}


def guard_inputs(catalog: ModelCatalog, recipe: Recipe) -> dict[str, str]:
    """The identities of gold's environment, of the retention text, and of each suite and its judge."""
    inputs = environment_settings(catalog, recipe, for_gold=True)
    if recipe.gold.retention:
        inputs["retention"] = reading_identity(recipe.gold.retention)
    for name, suite in recipe.gold.suites.items():
        inputs[f"suite_{name}"] = reading_identity(suite)
        inputs[f"judge_{name}"] = identify_judge(suite.judge, catalog).identity
    return inputs


def in_one_role(role: str, sources: Sequence[str]) -> dict[str, str]:
    """Several inputs of one role, as `ROLE_1`, `ROLE_2` and so on."""
    return {f"{role}_{number}": source for number, source in enumerate(sources, 1)}


def rows_identity(rows: Sequence[PromptRow]) -> str:
    return "sha256:" + digest([repr(row) for row in rows])


def length_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings from which the limits on answers' lengths are settled."""
    return {"serving": recipe.policy.serving.model_dump(), "cap": recipe.optimize.max_new_tokens}
