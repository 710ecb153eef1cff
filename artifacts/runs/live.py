"""Showing how a policy does in production on the run of the round that made it."""

from collections.abc import Sequence
from dataclasses import asdict

from rlhf_core.evaluation.live import LiveTest, VersionFigures
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Round
from rlhf_pipeline.artifacts.runs.display import show_state
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.workspace import Workspace

FINDING_TAG = "rlhf.live"
VERDICT_TAG = "rlhf.live_verdict"


def note_live(workspace: Workspace, name: str, versions: Sequence[VersionFigures], tests: Sequence[LiveTest]) -> None:
    """Log each version's figures, and the last test in which it was the candidate."""
    test_of = {test.candidate.version: test for test in tests}
    figures_of = {figures.version: figures for figures in versions}
    for entry in Ledger(workspace, name).finished():
        if entry.policy is None or entry.run_id is None or entry.policy not in figures_of:
            continue
        run = Run(workspace, entry.run_id)
        figures = figures_of[entry.policy]
        run.metrics(_numbers(figures, "live/"), step=figures.replies + figures.ratings)
        test = test_of.get(entry.policy)
        if test and not (test.verdict == "undecided" and is_worse_live(workspace, entry)):  # as in another, shorter log
            counts = {f"live/{key}": getattr(test, key) for key in ("wins", "losses", "ties", "evidence")}
            step = sum(one.replies + one.ratings for one in (test.champion, test.candidate))
            run.metrics(counts | _numbers(test.champion, "live/champion_"), step=step)
            run.tags({FINDING_TAG: str(test), VERDICT_TAG: test.verdict})
            show_state(workspace, run.id, entry.outcome, *entry.explanation(), str(test))


def _numbers(figures: VersionFigures, prefix: str) -> dict[str, float]:
    return {prefix + key: value for key, value in asdict(figures).items() if isinstance(value, int | float)}


def live_finding(workspace: Workspace, entry: Round) -> str:
    """Return what was last found of a round's candidate on live traffic, or an empty text."""
    return (entry.run_id and Run(workspace, entry.run_id).tag(FINDING_TAG)) or ""


def is_worse_live(workspace: Workspace, entry: Round) -> bool:
    return entry.run_id is not None and Run(workspace, entry.run_id).tag(VERDICT_TAG) == "worse"
