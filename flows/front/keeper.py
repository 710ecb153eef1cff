"""What the front does besides answering: it follows the ledger, watches a candidate, and delivers its logs."""

import threading
import time
from collections.abc import Callable

from rlhf_core.data.settings import MLFLOW, PreferenceSource
from rlhf_core.errors import cause_of
from rlhf_core.evaluation.live import CANDIDATE_TAG, CHAMPION_TAG
from rlhf_core.models.settings import Sampling
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.merged_copies import discard_copy
from rlhf_pipeline.artifacts.versions.models import resolve_model
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.artifacts.versions.served import served_model
from rlhf_pipeline.flows.front.backends import ServerChoice, VersionServer
from rlhf_pipeline.flows.front.journal import Journal
from rlhf_pipeline.flows.front.lineup import Lineup
from rlhf_pipeline.flows.live import measure_live, refresh_review_form

SECONDS_BETWEEN_LOOKS = 2
SECONDS_AFTER_A_FAILURE = 15
SECONDS_BETWEEN_FORMS = 60
REST_FACTOR = 10  # a job rests this many times as long as it took, so that it leaves the requests most of the time


class Keeper:
    """Keeps the right servers running for one recipe name."""

    def __init__(self, workspace: Workspace, name: str, server: ServerChoice, asked: Sampling | None) -> None:
        """`asked` is how the recipe, if one was given, has its original policy served."""
        self._workspace = workspace
        self._name = name
        self._server = server
        self._asked = asked
        self._ledger = Ledger(workspace, name)
        self._stopping = threading.Event()
        self._backends: list[VersionServer] = []
        self._candidate: str | None = None  # the version that is to get a share, until it loses that
        self._finding = ""
        self._form_filled = -float("inf")
        self._lineup: Lineup

    def start(self, champion: str, candidate: str | None, share: float, journal: Journal) -> Lineup:
        """Start the servers, and then the jobs that go on until `stop`."""
        self._lineup = Lineup(self._started(champion), share)
        self._candidate = candidate
        self._watch_candidate()  # one that was found worse before a restart gets no traffic again
        self._follow_ledger()
        for job in (self._follow_ledger, self._watch_candidate):
            threading.Thread(target=self._repeat, args=(job,), daemon=True).start()
        threading.Thread(target=self._deliver, args=(journal,), daemon=True).start()
        return self._lineup

    def stop(self) -> None:
        self._stopping.set()
        for backend in list(self._backends):
            backend.stop()

    def _repeat(self, job: Callable[[], None]) -> None:
        """Whatever goes wrong in a job, the servers that are running go on answering."""
        rest = float(SECONDS_BETWEEN_LOOKS)
        while not self._stopping.wait(rest):
            start = time.thread_time()
            succeeded = self._tried(job)
            rest = max(
                SECONDS_BETWEEN_LOOKS if succeeded else SECONDS_AFTER_A_FAILURE,
                REST_FACTOR * (time.thread_time() - start),
            )

    def _deliver(self, journal: Journal) -> None:
        while not self._stopping.is_set():
            journal.written.clear()
            if self._tried(journal.outbox.deliver):
                journal.written.wait()
                time.sleep(0.2)  # MLflow takes many at once for the price of few
            else:
                time.sleep(SECONDS_AFTER_A_FAILURE)

    def _tried(self, job: Callable[[], object]) -> bool:
        try:
            job()
        except Exception as error:
            if not self._stopping.is_set():
                say(f"Warning: {cause_of(error)} {self._lineup.champion.version} goes on answering; trying again soon.")
            return False
        return True

    def _follow_ledger(self) -> None:
        """Bring the lineup into line with the ledger, and replace any server that has died."""
        lineup = self._lineup
        champion = self._ledger.champion() or lineup.champion.version
        rejected = {entry.policy for entry in self._ledger.rounds() if entry.outcome == "rejected"}
        if self._candidate and self._candidate in (champion, *rejected):
            say(f"{self._candidate} is {'promoted' if self._candidate == champion else 'rejected'}, so its trial ends.")
            self._candidate = None
        running = {one.version: one for one in (lineup.champion, lineup.candidate) if one and one.is_running}
        candidate = self._candidate
        if lineup.candidate and lineup.candidate.version not in (candidate, champion):
            lineup.change(lineup.champion, None, self._stop)  # at once, since a new server takes a while
        if running.get(champion) is not lineup.champion:
            lineup.change(running.get(champion) or self._started(champion), running.get(candidate or ""), self._stop)
            say(f"{champion} answers now.")
        if candidate and candidate not in running:
            lineup.change(lineup.champion, None, self._stop)
            lineup.change(lineup.champion, self._started(candidate), self._stop)
            say(f"{candidate} gets its share of the sessions.")

    def _watch_candidate(self) -> None:
        """Test the candidate on its traffic so far, and take that away if it is clearly worse."""
        if self._candidate is None:
            return
        pair = {CHAMPION_TAG: self._lineup.champion.version, CANDIDATE_TAG: self._candidate}
        condition = " AND ".join(f"tags.`{tag}` = '{version}'" for tag, version in pair.items())
        source = PreferenceSource(source=MLFLOW + self._name)
        for test in measure_live(self._workspace, self._name, source, condition=condition).tests:
            if test.verdict == "worse":
                say(f"{test} It gets no more traffic.")
                self._candidate = None
            is_due = test.verdict == "worse" or time.monotonic() - self._form_filled > SECONDS_BETWEEN_FORMS
            if str(test) != self._finding and is_due:
                self._finding, self._form_filled = str(test), time.monotonic()
                refresh_review_form(self._workspace, self._name)

    def _started(self, ref: str) -> VersionServer:
        say(f"Starting a server for {ref}.")
        registry = Registry(self._workspace)
        model = served_model(registry, registry.get(ref, "policy"), resolve_model(registry, ref), self._asked)
        log = self._workspace.root / "logs" / f"serve-{ref.replace('/', '-').replace(':', '-')}.log"
        backend = VersionServer(ref, model, self._server, log)
        self._backends = [*(one for one in self._backends if one.is_running), backend]
        backend.wait_until_ready(self._stopping)
        return backend

    def _stop(self, backend: VersionServer) -> None:
        backend.stop()
        if not any(one.is_running and one.model.folder == backend.model.folder for one in self._backends):
            discard_copy(self._workspace, backend.model.folder)
