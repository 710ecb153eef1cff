"""Records, models, maths, training and evaluation, with no Prefect and no MLflow.

The names in `__all__` are the public API. Everything else may change between releases.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_UPDATE_CHECK", "1")

from rlhf_core.errors import GateError, InputError, RlhfError

if TYPE_CHECKING:
    from rlhf_core.api import compare, load_policy, load_reward, read_preferences, train_policy, train_reward

__all__ = [
    "GateError",
    "InputError",
    "RlhfError",
    "compare",
    "load_policy",
    "load_reward",
    "read_preferences",
    "train_policy",
    "train_reward",
]


def __getattr__(name: str) -> Any:
    """Import the API's functions on first use, since they load torch and most commands need none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'rlhf_core' has no attribute '{name}'")
    return getattr(import_module("rlhf_core.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
