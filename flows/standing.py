"""Bringing Prefect's pages into line with a recipe's ledger: the Summary, runs that were waiting, the review form."""

from collections.abc import Sequence
from datetime import UTC, datetime

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import actions, filters
from prefect.client.schemas.objects import FlowRun
from prefect.runtime import flow_run

from rlhf_core.reports.page import Table, escape_markdown, format_optional, markdown_table
from rlhf_pipeline.artifacts.ledger.rounds import AWAITING_APPROVAL, WAITING, Ledger, Round
from rlhf_pipeline.artifacts.runs.display import FLOW_RUN_TAG
from rlhf_pipeline.artifacts.runs.live import live_finding
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.endings import ended, state_name
from rlhf_pipeline.flows.review_form import fill_review_forms
from rlhf_pipeline.tasks.wiring.prefect_ui import artifact_key


def show_standing(workspace: Workspace, name: str, note: str = "", *, ends_waiting: bool = False) -> None:
    """Write a new Summary that starts with `note`, and correct whatever the ledger has overtaken.

    `ends_waiting` says that this flow run will end waiting for labels, and so takes over from any that did before.
    """
    ledger = Ledger(workspace, name)
    key = artifact_key(f"{name}-rounds")
    with get_client(sync_client=True) as client:
        form_link = fill_review_forms(client, workspace, name, ledger.awaiting_approval())
        summary = _summary(workspace, ledger, note, form_link)
        for run in _restate_waiting_runs(client, workspace, name, ledger.rounds(), ends_waiting):
            own = filters.ArtifactFilter.model_validate({"key": {"any_": [key]}, "flow_run_id": {"any_": [run.id]}})
            for outdated in client.read_artifacts(artifact_filter=own):
                client.update_artifact(outdated.id, actions.ArtifactUpdate(data=summary))
        client.create_artifact(
            actions.ArtifactCreate(
                key=key, type="markdown", description="Summary", data=summary, flow_run_id=flow_run.id
            )
        )


def verdict(entry: Round) -> str:
    """One round's outcome and its reasons, as the message of a state."""
    subject = f"Round {entry.round}, {entry.policy}" if entry.policy else f"Round {entry.round}"
    return " ".join([f"{subject}: {entry.outcome.replace('_', ' ')}.", *entry.explanation()])


def _summary(workspace: Workspace, ledger: Ledger, note: str, form_link: str | None) -> str:
    rounds = ledger.rounds()
    champion = ledger.champion()
    paragraphs = [escape_markdown(note)]
    if champion:
        now = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        why = escape_markdown(ledger.why_champion())
        paragraphs.append(f"The champion is **{escape_markdown(champion)}**, as of {now}. {why}")
    if rounds and rounds[-1].outcome == WAITING:
        paragraphs.append("Serve the labelling page with `rlhf label`.")
    if pending := ledger.awaiting_approval():
        how = f"[review it]({form_link})" if form_link else "use `rlhf approve` or `rlhf reject`"
        paragraphs.append(f"{escape_markdown(pending.policy)} awaits approval. Read its report, and {how}.")
        paragraphs.append(escape_markdown(live_finding(workspace, pending)))
    if rounds and rounds[-1].run_id:
        link = Run(workspace, rounds[-1].run_id).link
        paragraphs.append(f"[Round {rounds[-1].round} in MLflow, with its reports]({link})")
    columns = ["Round", "Policy", "Wins over the original", "KL", "Outcome", "Why"]
    paragraphs.append(markdown_table(Table(columns, [_row(entry) for entry in rounds])))
    return "\n\n".join(filter(None, paragraphs))


def _row(entry: Round) -> tuple[object, ...]:
    figures = format_optional(entry.win_rate, ".1%"), format_optional(entry.kl, "z.1f")
    return entry.round, entry.policy, *figures, entry.outcome, " ".join(entry.explanation()) or None


def _restate_waiting_runs(
    client: SyncPrefectClient, workspace: Workspace, name: str, rounds: Sequence[Round], ends_waiting: bool
) -> list[FlowRun]:
    """Give another state to each flow run that ended waiting and waits no longer. Returns those runs.

    So the waiting states list what needs a person now.
    """
    outcome = rounds[-1].outcome if rounds else None
    over = [] if outcome == AWAITING_APPROVAL else [AWAITING_APPROVAL, "blocked"]
    if outcome != WAITING or ends_waiting:
        over.append(WAITING)
    runs = [run for run in _runs_that_ended_in(client, workspace, name, over) if not _is_a_comparison(run)]
    for run in runs:
        if run.state_name == state_name(AWAITING_APPROVAL) and (entry := _round_played_by(workspace, run, rounds)):
            state = ended(entry.outcome, verdict(entry))
        elif run.state_name == state_name("blocked"):
            state = ended("skipped", "It played no round, since a review was due. That review is done.")
        else:
            state = ended("continued", "It waited for people. A later run has taken its round up.")
        client.set_flow_run_state(run.id, state, force=True)
    return runs


def take_up_comparison(workspace: Workspace, name: str) -> None:
    """Show that the comparisons which ended waiting for labels wait no longer, since a new one has started."""
    with get_client(sync_client=True) as client:
        for run in filter(_is_a_comparison, _runs_that_ended_in(client, workspace, name, [WAITING])):
            state = ended("continued", "It waited for people. A later comparison has taken its place.")
            client.set_flow_run_state(run.id, state, force=True)


def _runs_that_ended_in(
    client: SyncPrefectClient, workspace: Workspace, name: str, outcomes: Sequence[str]
) -> list[FlowRun]:
    states = {"name": {"any_": list(map(state_name, outcomes))}}
    wanted = filters.FlowRunFilter.model_validate({"tags": {"all_": [workspace.tag(name)]}, "state": states})
    return client.read_flow_runs(flow_run_filter=wanted)


def _is_a_comparison(run: FlowRun) -> bool:
    return run.name.endswith(": compare")


def _round_played_by(workspace: Workspace, run: FlowRun, rounds: Sequence[Round]) -> Round | None:
    """The last round that this flow run worked on."""
    played = (entry for entry in reversed(rounds) if entry.run_id)
    return next(
        (entry for entry in played if Run(workspace, entry.run_id or "").tag(FLOW_RUN_TAG) == str(run.id)), None
    )
