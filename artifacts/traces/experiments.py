"""Reading the traces of an MLflow experiment, a page at a time, and bringing a copy of them up to date.

MLflow lists a trace's summary, with its feedback, apart from its spans, which hold the text and are slow to fetch.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mlflow.entities import Assessment, TraceInfo
from mlflow.exceptions import MlflowException
from mlflow.tracing.client import TracingClient

from rlhf_core.data.logs import mlflow_traces
from rlhf_core.data.logs.copies import STAMP
from rlhf_core.data.logs.reading import log_conditions, prepared, traces_in
from rlhf_core.data.logs.records import Trace
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import Source
from rlhf_core.errors import InputError, brief
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.store.connection import SECONDS_TO_CONNECT, connect, is_empty, tracking_uri
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.workspace import Workspace

PAGE = 500  # the most that MLflow's server gives
SECONDS_IN_A_DAY = 86_400
DAYS_FOR_FEEDBACK = 30  # MLflow cannot search by when feedback came, so the summaries of this long are listed again


@dataclass(frozen=True)
class Experiment:
    """The traces in one MLflow experiment."""

    client: TracingClient
    id: str

    @classmethod
    def of(cls, workspace: Workspace, source: Source) -> "Experiment":
        """Open the experiment that a source names by its name or its id. Raise `InputError` if there is none."""
        name = source.experiment or ""
        uri = source.tracking_uri or tracking_uri(workspace)
        missing = InputError(
            f"There is no MLflow experiment '{name}' in {uri}. Check its name, or give its server as `--tracking-uri` "
            "(in a recipe, the source's `tracking_uri`)."
        )
        if source.tracking_uri is None:
            if is_empty(workspace):
                raise missing
            connect(workspace)
        elif uri.startswith("sqlite:///") and not Path(unquote(uri.removeprefix("sqlite:///"))).exists():
            raise missing  # MLflow would create it
        try:
            client = TracingClient(uri)
            found = patiently(lambda: client.store.get_experiment_by_name(name), SECONDS_TO_CONNECT)
            if found is None and name.isdecimal():
                found = client.store.get_experiment(name)
        except MlflowException as error:
            raise InputError(f"{source.source} could not be opened in {uri} ({brief(error)}).") from error
        if found is None or found.lifecycle_stage != "active":
            raise missing
        return cls(client, found.experiment_id)

    def summaries(self, since: float = 0, condition: str | None = None) -> Iterator[TraceInfo]:
        """Yield the traces from a time on, oldest first and without their spans.

        Each page starts at a time, since MLflow's own tokens count rows, which is slow and shifts as traces arrive.
        """
        start, token = int(max(0, since) * 1000), None
        seen: set[str] = set()
        while True:
            conditions = " AND ".join(filter(None, [f"attributes.timestamp_ms >= {start}", condition]))
            search = partial(self.client.search_traces, None, conditions, PAGE, ["timestamp_ms ASC"], token)
            page = patiently(partial(search, locations=[self.id], include_spans=False))
            yield from (trace.info for trace in page if trace.info.trace_id not in seen)
            if not page.token:
                return
            last = page[-1].info.request_time
            seen = (seen if last == start else set()) | {trace.info.trace_id for trace in page}
            start, token = last, page.token if last == start else None

    def read(self, summaries: Iterable[TraceInfo], reading: Reading[Any], *, with_text: bool = True) -> Iterator[Trace]:
        """Yield these traces as they are, with all their personal details."""
        remaining = iter(summaries)
        while page := list(islice(remaining, PAGE)):
            spans = {}
            if with_text:
                whole = patiently(partial(self.client.batch_get_traces, [summary.trace_id for summary in page]))
                spans = {trace.info.trace_id: trace.data.to_dict() for trace in whole}
            rows = ((f"trace {one.trace_id}", {"info": one.to_dict(), "data": spans.get(one.trace_id)}) for one in page)
            yield from traces_in(mlflow_traces, rows, reading)


@dataclass(frozen=True)
class Copy:
    """What has been read of an experiment."""

    traces: Sequence[Trace] = ()
    until: float = 0  # the time of the newest trace that was there

    def updated(self, experiment: Experiment, source: Source, reading: Reading[Any], *, rated_only: bool) -> "Copy":
        """Return the copy with the traces that are new, or whose feedback has changed.

        One that has since been deleted in MLflow stays, as after a server has cleared out its old traces.
        """
        by_id: defaultdict[str, list[Trace]] = defaultdict(list)
        for trace in self.traces:
            by_id[trace.id].append(trace)
        stamps: dict[str, str] = {}
        other_feedback: Counter[str] = Counter()
        until = self.until

        def changed() -> Iterator[TraceInfo]:
            nonlocal until
            for summary in experiment.summaries(since=self.until - DAYS_FOR_FEEDBACK * SECONDS_IN_A_DAY):
                until = max(until, min(time.time(), summary.request_time / 1000))
                usable = [one for one in summary.assessments if _may_count(one, source)]
                other_feedback.update(one.name for one in summary.assessments if not usable)
                stamp = digest(
                    summary.state.value, sorted((one.assessment_id, one.last_update_time_ms) for one in usable)
                )
                known = by_id.get(summary.trace_id)
                if known and known[0].attributes[STAMP] == stamp and not known[0].problem:
                    continue
                if known:
                    known.clear()
                if usable or not rated_only:
                    stamps[summary.trace_id] = stamp
                    yield summary

        conditions = log_conditions(source)
        for trace in prepared(experiment.read(changed(), reading), source, conditions, reading):
            by_id[trace.id].append(replace(trace, attributes={STAMP: stamps[trace.id]}))
        traces = [trace for same in by_id.values() for trace in same]
        conditions.report(reading, may_keep_none=bool(traces))
        if not traces and not self.traces:
            raise _nothing_to_read(source, other_feedback, rated_only=rated_only)
        return Copy(traces, until)


def _may_count(assessment: Assessment, source: Source) -> bool:
    is_asked_for = assessment.source.source_type == "HUMAN" or assessment.name == source.feedback
    return is_asked_for and assessment.valid is not False


def _nothing_to_read(source: Source, other_feedback: Counter[str], *, rated_only: bool) -> InputError:
    message = f"{source.source} has no traces{' with feedback from people' if rated_only else ''} yet."
    if other_feedback:
        names = ", ".join(f"{name[:60]} ({count:,})" for name, count in other_feedback.most_common(20))
        message += f" Models or code gave: {names}. To use one, name it with `--feedback` (in a recipe, `feedback`)."
    return InputError(message)
