"""Running the front, from finding the champion to the last delivery of its logs."""

import signal
from dataclasses import dataclass
from socket import socket

import uvicorn

from rlhf_core.errors import InputError
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.connection import experiment_id
from rlhf_pipeline.artifacts.store.lease import exclusive
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.traces.outbox import Outbox
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.front.app import create_app
from rlhf_pipeline.flows.front.backends import ServerChoice
from rlhf_pipeline.flows.front.journal import Journal
from rlhf_pipeline.flows.front.keeper import Keeper

SECONDS_TO_FINISH = 120  # for the requests that are under way at Ctrl-C


@dataclass(frozen=True)
class FrontSettings:
    """What the command line says, and the key that clients must give."""

    candidate: str | None
    share: float
    server: ServerChoice
    redact: bool
    key: str | None


def run_front(
    workspace: Workspace, name: str, recipe: Recipe | None, settings: FrontSettings, listener: socket, address: str
) -> None:
    """Serve a recipe name until Ctrl-C or SIGTERM. With its `recipe`, that works before its first round."""
    registry = Registry(workspace)
    champion = Ledger(workspace, name).champion() or _stored_original(workspace, name, recipe)
    candidate = registry.get(settings.candidate, "policy").ref if settings.candidate else None
    experiment_id(workspace, name)
    journal = Journal(Outbox(workspace, name), redact=settings.redact)
    keeper = Keeper(workspace, name, settings.server, recipe.sampling if recipe else None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        lineup = keeper.start(champion, candidate, settings.share, journal)
        app = create_app(name, lineup, journal, settings.key)
        say(f"Serving {lineup.champion.version} at {address}/v1. Its traces are the source `mlflow:{name}`.")
        config = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=SECONDS_TO_FINISH, timeout_keep_alive=75
        )
        uvicorn.Server(config).run([listener])
    except KeyboardInterrupt:
        pass
    finally:
        keeper.stop()
    journal.outbox.deliver()
    say("Stopped. All replies and feedback are in MLflow.")


def _stored_original(workspace: Workspace, name: str, recipe: Recipe | None) -> str:
    """Store `policy.model` as the first round would, so that the traces name the version that it will know."""
    if recipe is None:
        raise InputError(
            f"'{name}' has no champion in {workspace.root}. Check `--workspace`. To serve a model before its first "
            "round, give the recipe's file in place of its name."
        )
    from rlhf_pipeline.tasks.start import store_base  # it imports Prefect, which the front otherwise does without
    from rlhf_pipeline.tasks.wiring.context import RoundContext

    with exclusive(workspace, name):
        return store_base.fn(RoundContext(workspace, name, recipe.experiment or name, recipe=recipe))
