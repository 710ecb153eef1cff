"""The command `label`, which serves the page on which people vote."""

import hmac
import os
import secrets
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from cyclopts import Parameter

from rlhf_core.errors import InputError
from rlhf_core.runtime.console import plain_console, say
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption
from rlhf_pipeline.flows.servers.listening import address_of, is_loopback, listen, secret_in


def label(
    name: Annotated[str | None, Parameter(help="A recipe, or its name. Default: all that are waiting.")] = None,
    /,
    *,
    host: Annotated[str, Parameter(help="Default: 127.0.0.1. Any but a loopback address needs a token.")] = "127.0.0.1",
    port: Annotated[int, Parameter(help="Default: 8765. 0 takes a free one.")] = 8765,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Serve the page on which people label a round's answers, until Ctrl-C."""
    import uvicorn

    from rlhf_core.labelling.lead import lead_secret
    from rlhf_core.labelling.queue import LabelQueue
    from rlhf_pipeline.flows.labelling.app import create_app
    from rlhf_pipeline.flows.recipes import find_recipe

    store = Workspace.at(workspace)
    if not store.labels.exists():
        raise InputError(f"No round in {store.root} has asked for labels. Run a recipe with a `human` judge first.")
    if name and Path(name).is_file():
        name = find_recipe(name).name
    queue = LabelQueue(store.labels)
    token = token_for(host)
    listener = listen(host, port)

    waiting = queue.waiting(name)
    for batch, tally in waiting.items():
        say(f"{batch.name}, round {batch.round}: {tally.done:,} of {tally.items:,} items are done.")
    if not waiting:
        scope = f" under the name {name}" if name else ""
        say(f"Nothing is waiting for labels{scope} now.")
    port = listener.getsockname()[1]
    # It outlasts a restart, and changes with RLHF_LABEL_TOKEN.
    chosen_token = os.environ.get("RLHF_LABEL_TOKEN", "")
    lead_token = hmac.new(lead_secret(queue).encode(), chosen_token.encode(), "sha256").hexdigest() if token else None
    terminal = plain_console(stderr=True)  # not `say`, which hides tokens because it also logs
    terminal.print(f"Label at {_page_url(host, port, token)}")
    terminal.print(f"The lead's view is at {_page_url(host, port, lead_token, 'lead.html')}")

    config = uvicorn.Config(create_app(queue, name, token, lead_token), log_level="warning")
    try:
        uvicorn.Server(config).run([listener])
    except KeyboardInterrupt:
        say("Stopped. Every vote is saved.")
    return Output.json_only({})


def token_for(host: str) -> str | None:
    """Return the secret that the page's visitors must present, or None if they need none.

    It is RLHF_LABEL_TOKEN if that is set. Otherwise a random one is made, unless only this machine can reach `host`.
    """
    token = secret_in("RLHF_LABEL_TOKEN")
    return token if token or is_loopback(host) else secrets.token_urlsafe(24)


def _page_url(host: str, port: int, token: str | None, page: str = "") -> str:
    """Return the address that people open in their browsers."""
    url = f"{address_of(host, port)}/{page}"
    return f"{url}#token={quote(token)}" if token else url
