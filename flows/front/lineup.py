"""Which version answers which session, and changing versions without dropping a request."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rlhf_core.evaluation.live import CANDIDATE_TAG, CHAMPION_TAG, SHARE_TAG
from rlhf_core.runtime.hashing import derive_seed
from rlhf_pipeline.flows.front.backends import VersionServer

_LOTS = 1_000_000


@dataclass(frozen=True)
class Assignment:
    """The server that is to answer a request, and the tags that say how it was chosen."""

    backend: VersionServer
    tags: dict[str, str]
    is_candidate: bool = False


class Lineup:
    """The champion's server and any candidate's. Requests use it on one thread while another changes it."""

    def __init__(self, champion: VersionServer, share: float) -> None:
        self.champion = champion
        self.candidate: VersionServer | None = None
        self._share = share
        self._lock = threading.Lock()

    @contextmanager
    def assigned(self, session: str, *, champion_only: bool = False) -> Iterator[Assignment]:
        """Yield the session's server, which is not stopped before the block ends."""
        with self._lock:
            assignment = self._assignment(session, None if champion_only else self.candidate)
            assignment.backend.busy += 1
        try:
            yield assignment
        finally:
            with self._lock:
                assignment.backend.busy -= 1

    def _assignment(self, session: str, candidate: VersionServer | None) -> Assignment:
        """A hash keeps a session with its version, also across restarts. Each candidate gets other sessions."""
        tags = {CHAMPION_TAG: self.champion.version}
        if candidate is None:
            return Assignment(self.champion, tags)
        tags |= {CANDIDATE_TAG: candidate.version, SHARE_TAG: str(self._share)}
        if derive_seed(candidate.version, session) % _LOTS < self._share * _LOTS:
            return Assignment(candidate, tags, is_candidate=True)
        return Assignment(self.champion, tags)

    def change(
        self, champion: VersionServer, candidate: VersionServer | None, stop: Callable[[VersionServer], None]
    ) -> None:
        """Send new requests to these. Any other server is stopped once its last request has ended."""
        with self._lock:
            leaving = [one for one in (self.champion, self.candidate) if one and one not in (champion, candidate)]
            self.champion, self.candidate = champion, candidate

        def stop_when_idle(backend: VersionServer) -> None:
            while backend.busy:
                time.sleep(0.1)
            stop(backend)

        for backend in leaving:
            threading.Thread(target=stop_when_idle, args=(backend,), daemon=True).start()
