"""What a flow run shows in the Prefect UI: messages, summaries, and links to and from MLflow."""

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rlhf_core.reports.page import escape_markdown
from rlhf_core.runtime.console import LOG
from rlhf_pipeline.artifacts.store.links import prefect_link
from rlhf_pipeline.artifacts.store.workspace import Workspace

if TYPE_CHECKING:
    from rlhf_pipeline.artifacts.runs.run import Run

SECONDS_TO_KEEP_AWAY = 600
_last_failure = -float(SECONDS_TO_KEEP_AWAY)
_bars: dict[str, UUID] = {}  # the one progress bar of each flow run

_handler = APILogHandler()
_handler.addFilter(lambda record: FlowRunContext.get() is not None)
LOG.addHandler(_handler)


def try_in_prefect(call: Callable[[], object]) -> None:
    """Make a call that only updates the UI. If the server is away, such calls are skipped for a while."""
    global _last_failure
    if FlowRunContext.get() and time.monotonic() - _last_failure >= SECONDS_TO_KEEP_AWAY:
        try:
            call()
        except httpx.HTTPError:
            _last_failure = time.monotonic()


def show_summary(markdown: str, key: str, title: str) -> None:
    try_in_prefect(lambda: create_markdown_artifact(markdown, artifact_key(key), title))


def artifact_key(text: str) -> str:
    """The text in the characters that Prefect allows in an artifact's key."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def show_progress(percent: float, text: str) -> None:
    def show() -> None:
        if flow_run.id in _bars:
            update_progress_artifact(_bars[flow_run.id], percent, text)
        else:
            _bars[flow_run.id] = cast(UUID, create_progress_artifact(percent, description=text))

    try_in_prefect(show)


def name_flow_run(name: str) -> None:
    def rename() -> None:
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, name=name)

    try_in_prefect(rename)


def link_both_ways(workspace: Workspace, run: "Run", title: str) -> None:
    link_back(workspace, run)
    try_in_prefect(
        lambda: create_link_artifact(
            run.link, f"{escape_markdown(title)}, in MLflow", description=f"MLflow: {escape_markdown(title)}"
        )
    )


def link_back(workspace: Workspace, run: "Run") -> None:
    """Put on an MLflow run a link to the flow run that is working on it."""
    if flow_run.id:
        link = prefect_link(workspace, f"runs/flow-run/{flow_run.id}")
        run.tags({"prefect.flow_run_id": flow_run.id, "mlflow.note.content": f"[Open the flow run in Prefect]({link})"})
