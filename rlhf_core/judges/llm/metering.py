"""The connection under the `openai` client. It sees every try of a call, and so counts them against the budget."""

import asyncio
from typing import Any

import httpx2
import openai

from rlhf_core.credentials import hide_secrets
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.llm.responses import lasting_cause, reply_text

# The client adds headers from OPENAI_* variables, which are not meant for every host.
_HEADERS_TO_KEEP = ("host", "accept", "accept-encoding", "content-type", "content-length", "user-agent")


class OutOfBudget(openai.OpenAIError):
    """`max_calls` allows no further try."""


class MeteredConnection(httpx2.AsyncClient):
    """Charges each request before it is sent, and refunds one on which the server did no work."""

    def __init__(self, budget: Budget, key_header: dict[str, str], seconds: float) -> None:
        super().__init__(limits=httpx2.Limits())
        self._budget = budget
        self._key_header = key_header
        self._seconds = seconds

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        kept = {name: value for name, value in request.headers.items() if name in _HEADERS_TO_KEEP}
        request.headers = httpx2.Headers(kept | self._key_header)
        if not self._budget.charge():
            raise OutOfBudget
        try:
            async with asyncio.timeout(self._seconds):  # the client's own limit starts again with each byte
                response = await super().send(request, **options)
                await response.aread()
        except TimeoutError:
            raise httpx2.ReadTimeout("no reply", request=request) from None
        except httpx2.ConnectError:
            self._budget.refund()
            raise
        if response.is_success:
            _require_completion(response)
            return response
        self._budget.refund()
        if lasting_cause(response.status_code, response.text):
            response.headers["x-should-retry"] = "false"
        return response


def _require_completion(response: httpx2.Response) -> None:
    """Raise an error that the client retries if the body is something else, such as a proxy's page."""
    try:
        reply_text(response.json())
    except ValueError:
        start = hide_secrets(response.text)[:100]
        raise httpx2.DecodingError(f"its reply is not a chat completion ({start!r})") from None
