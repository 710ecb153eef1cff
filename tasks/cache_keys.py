"""Which settings decide whether a stage's earlier result can be used again."""

from collections.abc import Mapping
from typing import Any

from rlhf_core.defaults import ADDED_KEYS

# Where something lies is left out of keys: `inputs` says what it is, so moving a folder reruns nothing.
_LOCATIONS = frozenset({"model", "function", "source", "sources", "from"})
# So are settings that change no result.
_OPERATIONAL = frozenset({"api_key_env", "concurrency", "timeout", "retries", "max_calls", "checkpoint_every"})
# Inside these the keys are the user's own words, which may be any of the above and must all count.
NAMED_SECTIONS = frozenset({"suites", "benchmarks", "criteria"})
USERS_DATA = frozenset({"schema", "columns", "winner_values", "slices", "min_parts", "probes"})


def essentials(settings: Any, implied: Mapping[str, Any] = ADDED_KEYS) -> Any:
    """Settings as plain data, without those that have no bearing on a result or that have their `implied` value."""
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for key, value in settings.items():
        if key in _LOCATIONS | _OPERATIONAL or (key in implied and value == implied[key]):
            continue
        if key in USERS_DATA:
            kept[key] = value
        elif key in NAMED_SECTIONS:
            kept[key] = {name: essentials(section, implied) for name, section in value.items()}
        else:
            kept[key] = essentials(value, implied)
    return kept
