"""Looking at a recipe's stored results from Python, such as in a notebook.

MLflow, pandas and torch are imported inside the methods, so that importing the package stays quick.
"""

from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rlhf_core
from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.store.references import Reference, is_reference
from rlhf_pipeline.artifacts.store.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

# The columns of `rounds()` that a notebook shows for the project itself.
OVERVIEW_COLUMNS = ["round", "reward_accuracy", "policy", "win_rate", "kl", "outcome"]


class Project:
    """The rounds, votes, training curves and models that are stored under one recipe name.

        project = Project("support-bot", workspace="runs")
        project.metrics().plot(x="step", y="policy/kl")
        project.load("policy@champion").generate(["Where is my order?"])

    `name` is the recipe's `name`. `workspace` defaults to $RLHF_WORKSPACE, else ./rlhf-workspace. A project only
    reads, takes no recipe's lock and needs no Prefect server, so it can be used while a round runs. Each call reads
    the store anew.

    Raises `rlhf_core.InputError` if there is no such workspace, or nothing in it has that name.
    """

    def __init__(self, name: str, workspace: str | Path | None = None) -> None:
        from rlhf_pipeline.artifacts.store.connection import is_empty
        from rlhf_pipeline.artifacts.versions.registry import Registry

        self.name = name
        self._workspace = Workspace.at(workspace)
        if is_empty(self._workspace):
            root = self._workspace.root
            cause = "nothing has been stored in it" if root.is_dir() else "there is no such folder"
            raise InputError(
                f"{root} is not a workspace: {cause}. Give as `workspace` the folder that `rlhf run` used."
            )
        self._registry = Registry(self._workspace)
        self._registry.require_names(name)

    def rounds(self) -> "pd.DataFrame":
        """Return a row for each round. The columns are the keys of a round under `rlhf run --json`."""
        from rlhf_pipeline.artifacts.export.tables import rounds_table

        return rounds_table(self._workspace, self.name)

    def votes(self) -> "pd.DataFrame":
        """Return a row for each vote on a pair of answers, with `prompt`, `response_a`, `response_b` and `winner`.

        These are the votes that the rounds have gathered so far, and any that `rlhf data import` has added. A ranking
        of several answers gives a row for each pair. Details such as `annotator` are columns if some vote has them.
        People's votes on tests, which train nothing, are here too. Only they have a `test_of`, such as "round 2".
        """
        from rlhf_pipeline.artifacts.export.tables import votes_table

        return votes_table(self._workspace, self.name)

    def ratings(self) -> "pd.DataFrame":
        """Return a row for each thumb up or down, with `prompt`, `response` and `label`, which is True for up."""
        from rlhf_pipeline.artifacts.export.tables import ratings_table

        return ratings_table(self._workspace, self.name)

    def rollouts(self) -> "pd.DataFrame":
        """Return a row for each answer sampled in training, with `round`, `step`, `prompt`, `response` and its scores.

        Rounds that sample nothing while they train, such as DPO's, have no rows.
        """
        from rlhf_pipeline.artifacts.export.tables import rollouts_table

        return rollouts_table(self._workspace, self.name)

    def metrics(self) -> "pd.DataFrame":
        """Return a row for each training step, with `round`, `step` and a column for each metric, such as `policy/kl`.

        A metric is NaN at the steps where it was not measured: `gold/score`, for one, is measured only at evaluations.
        Step 0 is the evaluation before training.
        """
        from rlhf_pipeline.artifacts.export.tables import metrics_table

        return metrics_table(self._workspace, self.name)

    def load(self, reference: str) -> Any:
        """Load a stored model, named as in "policy@champion", "policy:2" or "reward:1".

        A policy has `.generate(prompts)`, and a reward model `.score(prompts, responses)`. A whole reference, such as
        a cell of `rounds()["policy"]`, works too.
        """
        from rlhf_pipeline.artifacts.versions.models import resolve_model

        whole_reference = reference if "/" in reference else f"{self.name}/{reference}"
        if not is_reference(whole_reference):
            raise InputError(
                f"'{reference}' does not name a stored model. Write KIND:VERSION or KIND@ALIAS, such as "
                "policy@champion, policy:2 or reward@latest."
            )
        folder = resolve_model(self._registry, whole_reference).folder
        if Reference.parse(whole_reference).kind == "policy":
            return rlhf_core.load_policy(folder)
        return rlhf_core.load_reward(folder)

    def __repr__(self) -> str:
        return f"Project({self.name!r}, workspace={str(self._workspace.root)!r})"

    def _repr_html_(self) -> str:
        """Return what a notebook shows: the name, the champion and a table of the rounds."""
        from rlhf_pipeline.artifacts.ledger.rounds import Ledger

        heading = f"<b>{escape(self.name)}</b> in <code>{escape(str(self._workspace.root))}</code>"
        rounds = self.rounds()
        if rounds.empty:
            return f"<p>{heading}. No round has begun.</p>"
        champion = Ledger(self._workspace, self.name).champion()
        overview = rounds[OVERVIEW_COLUMNS].to_html(index=False, na_rep="-", float_format="{:.3f}".format)
        return f"<p>{heading}. Champion: <code>{escape(champion or 'none yet')}</code></p>\n{overview}"
