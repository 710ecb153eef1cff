"""Bringing what earlier releases stored in MLflow up to date: the settings of their open rounds, and their models.

The migrations of plain files are in `rlhf_core/migrations.py`.
"""

from contextlib import suppress
from typing import Any

from rlhf_core.data.formats.sources import READER_VERSION
from rlhf_core.errors import RlhfError
from rlhf_core.models.settings import Serving
from rlhf_core.recipe import Recipe
from rlhf_core.recipe.round_settings import RoundSettings
from rlhf_pipeline.artifacts.ledger.events import FORMAT
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.flavours import add_flavours
from rlhf_pipeline.artifacts.versions.registry import FORMAT as VERSION_FORMAT
from rlhf_pipeline.artifacts.versions.registry import Registry

FORMAT_TAG = "rlhf.defaults"  # on a round's run: the ledger format in which it opened. Format 1 set none

# The defaults of rounds that opened in ledger formats 1 and 2, where they are not today's.
_DEFAULTS_OF_BOTH = {
    "policy.max_prompt_tokens": 512,
    "sft.max_length": 1024,
    "reward.max_length": 1024,
    "optimize.max_new_tokens": 256,
    "optimize.loop_penalty": 0.0,
}
_DEFAULTS_OF_FORMAT_1 = {"storage.dtype": "fp32", "sft.adam_eps": 1e-5, "reward.batch_size": 16, "reward.harden": False}
_OPTIMIZE_OF_FORMAT_1 = {"optimize.learning_rate": 1e-5, "optimize.adam_eps": 1e-5, "optimize.max_unfinished": 0.5}
_WITH_A_FIXED_RATE = {"optimize.epochs": 2, "optimize.gae_lambda": 0.95}
# The settings that their cache keys lack, at these values.
_NOT_IN_THEIR_KEYS = {
    **dict.fromkeys(["harden", "overlap", "fold_system", "experts", "sees_reasoning", "allow_longer"], False),
    **dict.fromkeys(["kl_per_step", "quantize", "data_dir", "format", "good_from"]),
    "reader": READER_VERSION,  # an open round keeps the imports that it has
    **dict.fromkeys(["options", "extra_body", "chat_template_kwargs", "columns"], {}),  # noqa: RUF024
    "serving": Serving().model_dump(),
    "adam_eps": 1e-5,
    "kto": {"beta": 0.1, "good_weight": None, "bad_weight": None},
    "loop_penalty": 0.0,
    "max_looping_increase": 0.02,
    "min_relevance_ratio": 0.6,
}


def format_at_opening(ledger: Ledger, number: int, run: Run | None) -> int:
    """The ledger format of the release that began the round. `run` is its MLflow run, which precedes its entry."""
    if run:
        return int(run.tag(FORMAT_TAG) or 1)
    return ledger.first_format(number) or FORMAT


def settings_of_round(recipe: Recipe, ledger: Ledger, number: int, ledger_format: int) -> RoundSettings:
    """The round's stored settings or, until it has any, those of a round that opens in that format."""
    for entry in ledger.rounds():
        if entry.round == number and entry.settings:
            return entry.settings
    return _migrated(recipe, ledger_format) if ledger_format < 3 else RoundSettings.of(recipe)


def _migrated(recipe: Recipe, ledger_format: int) -> RoundSettings:
    """The settings of a round that opened in that format, under which it keeps its votes and its checkpoints."""
    optimize = recipe.optimize
    defaults: dict[str, Any] = RoundSettings.of(recipe).defaults | _DEFAULTS_OF_BOTH
    if optimize.needs_reward:  # its reward may be in use already, and today's test will judge the result
        defaults["reward.gate.probes"] = dict.fromkeys(["empty", "gibberish", "repetition"], 1.0)

    has_a_rate = optimize.learning_rate is not None
    if ledger_format == 1:
        defaults |= _DEFAULTS_OF_FORMAT_1 | {"gold.max_prompts": recipe.gold.prompts}
        asks_for_pacing = optimize.kl_per_step or ("learning_rate" in optimize.model_fields_set and not has_a_rate)
        if not asks_for_pacing:
            defaults |= _OPTIMIZE_OF_FORMAT_1
            has_a_rate = True

    keyed_as_null: dict[str, Any] = {}
    if has_a_rate:
        defaults |= _WITH_A_FIXED_RATE
    if has_a_rate or not optimize.is_paced:
        defaults["optimize.critic.kind"] = "separate"
    if has_a_rate and optimize.method.has_critic and optimize.group_size is None:
        defaults["optimize.group_size"] = keyed_as_null["group_size"] = 1
    return RoundSettings(defaults=defaults, keyed_as_absent=_NOT_IN_THEIR_KEYS, keyed_as_null=keyed_as_null)


def upgrade_to_flavours(registry: Registry, ref: str) -> None:
    """Add MLflow's files to a model of an earlier format. A damaged one is left for whatever reads it to report."""
    with suppress(RlhfError):
        version = registry.get(ref)
        if version.format < VERSION_FORMAT:
            add_flavours(registry, Reference.parse(ref).kind, version.files, registry.fetch(version))
            registry.show_how_to_load(version)
            registry.note_upgrade(ref)
