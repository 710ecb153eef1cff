"""Prefect flows, the `rlhf` command, and bundled recipes.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from rlhf_pipeline.flows.api import run
from rlhf_pipeline.flows.project import Project

__all__ = ["Project", "run"]
