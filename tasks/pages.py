"""Publishing a report: a file in the workspace, the page and its figures in MLflow, a summary in Prefect."""

from pathlib import Path

from rlhf_core.atomic import atomic_path
from rlhf_core.console import say
from rlhf_core.reports.page import Page, plain
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.live import show_summary


def publish_page(page: Page, kind: str, path: Path, run: Run) -> None:
    html = page.html().encode()
    with atomic_path(path) as draft:
        draft.write_bytes(html)
    figures = {f"{kind}-figures/{picture.name}.png": picture.png for picture in page.pictures()}
    run.files({f"{kind}.html": html, **figures})
    summary = f"{page.summary()}\n\nThe whole page is {kind}.html in [its MLflow run]({run.link}), and {plain(path)}."
    show_summary(summary, f"{path.parent.name}-{kind}", plain(page.title))
    say(f"  Report: {path}")


def publish_round_page(job: Job, kind: str, page: Page) -> None:
    assert job.run_id is not None
    publish_page(page, kind, job.report(kind), Run(job.workspace, job.run_id))
