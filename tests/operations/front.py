"""Running `rlhf serve` for a test, and talking to it as an application does."""

import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

from tests.servers import PROGRAMS, eventually, free_ports, running


@dataclass
class Front:
    process: subprocess.Popen
    url: str
    log: Path
    key: str

    def __post_init__(self):
        self.openai = openai.OpenAI(base_url=self.url, api_key=self.key or "none", max_retries=0, timeout=900)
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {self.key or 'none'}"}, timeout=60
        )

    def ask(self, question, **options):
        return self.openai.chat.completions.create(
            model="any", messages=[{"role": "user", "content": question}], **options
        )

    def rate(self, reply_id, **feedback):
        self.http.post("/feedback", json={"id": reply_id, **feedback}).raise_for_status()

    @property
    def lineup(self):
        (model,) = self.openai.models.list().data
        return model.champion, model.candidate

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert (self.process.wait(120), "Traceback" in self.log.read_text()) == (0, False), self.log.read_text()


@contextmanager
def front(workspace, *arguments, port=None, key=""):
    port = port or free_ports(1)[0]
    log = workspace.parent / f"serve-{port}.log"
    log.write_text("")
    command = [PROGRAMS / "rlhf", "serve", *map(str, arguments), "--port", str(port), "--workspace", workspace]
    with running(log, command, env=os.environ | {"RLHF_SERVE_KEY": key}) as process:
        eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 600)
        assert process.poll() is None, log.read_text()
        yield Front(process, f"http://127.0.0.1:{port}/v1", log, key)
