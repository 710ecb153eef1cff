"""What MLflow's pages show of a run at a glance: how it stands, in its name; why, in its description; its colour."""

import colorsys
from functools import partial

from mlflow.entities import RunTag, ViewType

from rlhf_core.reports.page import escape_markdown
from rlhf_pipeline.artifacts.store.connection import connect, every_page
from rlhf_pipeline.artifacts.store.links import prefect_link
from rlhf_pipeline.artifacts.store.workspace import Workspace

STATE_TAG = "rlhf.state"
TITLE_TAG = "rlhf.title"  # the run's name without its state
FLOW_RUN_TAG = "prefect.flow_run_id"
COLOUR_TAG = "mlflow.runColor"
RUNNING = "running"
GOLDEN_TURN = 0.381966  # of the colour wheel. Steps of this size keep any few neighbours far apart


def show_state(workspace: Workspace, run_id: str, state: str, *reasons: str) -> None:
    """Tag a run with its state, such as `not_better` or `failed`, and describe it with a paragraph for each reason.

    The run table shows no tags unless asked, so a run that has no parent also gets its state in its name.
    """
    client = connect(workspace)
    run = client.get_run(run_id)
    tags = run.data.tags
    paragraphs = [escape_markdown(reason) for reason in reasons if reason]
    if FLOW_RUN_TAG in tags:
        link = prefect_link(workspace, f"runs/flow-run/{tags[FLOW_RUN_TAG]}")
        paragraphs.append(f"[Open the flow run in Prefect]({link})")
    title = tags.get(TITLE_TAG) or run.info.run_name or ""
    shown = {STATE_TAG: state, TITLE_TAG: title, "mlflow.note.content": "\n\n".join(paragraphs)}
    client.log_batch(run_id, tags=[RunTag(key, value) for key, value in shown.items()])
    if "mlflow.parentRunId" not in tags:
        client.update_run(run_id, name=_prefix(state) + title)


def _prefix(state: str) -> str:
    """It comes first, since the table cuts a name after some twenty letters."""
    return "" if state == RUNNING else f"{state.replace('_', ' ').capitalize()}: "


def next_colour(workspace: Workspace, experiment: str) -> str:
    """A colour that no run of the experiment has been given. MLflow's own choice has few, and repeats them."""
    condition = f"tags.`{COLOUR_TAG}` LIKE '%'"
    taken = len(every_page(partial(connect(workspace).search_runs, [experiment], condition, ViewType.ALL)))
    channels = colorsys.hls_to_rgb((0.6 + taken * GOLDEN_TURN) % 1, (0.45, 0.33, 0.58)[taken // 5 % 3], 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
