"""Records, models, maths, training and evaluation, with no Prefect and no MLflow.

The names in `__all__` are the public API. Everything else may change between releases.
"""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_UPDATE_CHECK", "1")

from rlhf_core.errors import InputError, RlhfError

__all__ = ["InputError", "RlhfError"]
