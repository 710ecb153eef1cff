"""HTTP requests to an inference server, with errors that say whether trying again can help."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import httpx

from rlhf_core.distributed.settings import ServerSettings
from rlhf_core.errors import InputError, PassingFault, brief
from rlhf_core.generation.servers.transfers import Transfers
from rlhf_core.runtime.background import in_background

Body = dict[str, Any]
SECONDS_TO_CONNECT = 10
WRONG_SERVER_ADVICE = "Check that the server that `hardware.generator` names has that port, and check its options."
VARIABLE_THAT_OPENS = {
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
}


class Connection:
    """Raises PassingFault if the server is down, hangs or fails, and InputError if it refuses a request."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.name = f"The server at {settings.url}"
        self._key = os.environ.get(settings.api_key_env or "", "").strip()

    def get(self, route: str) -> httpx.Response:
        return self._send("GET", route, [None], concurrency=1)[0]

    def post(self, route: str, body: Body | None = None) -> httpx.Response:
        return self._send("POST", route, [body], concurrency=1)[0]

    def read(self, response: httpx.Response, key: str) -> Any:
        """The value of `key` in a response's JSON."""
        try:
            return response.json()[key]
        except (ValueError, LookupError, TypeError) as error:
            route = response.url.path
            raise InputError(f"{self.name} answered {route} with no `{key}`. {WRONG_SERVER_ADVICE}") from error

    def post_all(self, route: str, bodies: Sequence[Body], concurrency: int) -> list[httpx.Response]:
        """Post each body, up to `concurrency` at once. The first failure cancels the rest."""
        return self._send("POST", route, bodies, concurrency)

    def _send(self, method: str, route: str, bodies: Sequence[Body | None], concurrency: int) -> list[httpx.Response]:
        if self._settings.api_key_env and not self._key:
            raise InputError(f"The server's key is missing: set the environment variable {self._settings.api_key_env}.")

        async def send_all() -> list[httpx.Response]:
            slots = asyncio.Semaphore(concurrency)
            async with self._client() as client:

                async def send(body: Body | None) -> httpx.Response:
                    async with slots:
                        return self._checked(route, await client.request(method, route, json=body))

                return await asyncio.gather(*map(send, bodies))

        try:
            # In a thread, because the caller may be in an event loop already, as a notebook is.
            return in_background(lambda: asyncio.run(send_all())).result()
        except httpx.ReadTimeout as error:
            Transfers(self._settings).hang_marker.touch()  # vLLM says that it is healthy even when it is stuck
            waited = f"{self._settings.timeout:g} s (`hardware.server.timeout`)"
            raise PassingFault(f"{self.name} has not answered {route} in {waited}") from error
        except httpx.TransportError as error:
            problem = f"{self.name} is not running, or has died ({brief(error)})"
            if self._settings.command is None:
                problem += ". Start it, check `hardware.server.url`, or give a `command` that starts it"
            raise PassingFault(problem) from error

    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self._settings.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(self._settings.timeout, connect=SECONDS_TO_CONNECT),
            limits=httpx.Limits(max_keepalive_connections=0),  # a server may close an idle one as it is reused
            trust_env=False,  # a proxy for the internet does not reach a cluster's own machines
        )

    def _checked(self, route: str, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        text = response.text.replace(self._key, "…") if self._key else response.text
        problem = f"{self.name} answered {route} with {response.status_code}: {' '.join(text.split())[:300]}"
        if response.is_server_error:
            raise PassingFault(problem)
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise InputError(f"{problem}. Name the variable that holds its key in `hardware.server.api_key_env`.")
        if response.status_code == httpx.codes.NOT_FOUND and route in VARIABLE_THAT_OPENS:
            raise InputError(f"{problem}. vLLM has that route only if it is started with {VARIABLE_THAT_OPENS[route]}.")
        raise InputError(f"{problem}. {WRONG_SERVER_ADVICE}")
