"""`label`."""

import os
import secrets
import socket
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from cyclopts import Parameter

from rlhf_core.console import say
from rlhf_core.errors import InputError, brief
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption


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

    from rlhf_core.labelling.queue import LabelQueue
    from rlhf_pipeline.flows.labelling.app import create_app
    from rlhf_pipeline.flows.recipes import find_recipe

    place = Workspace.at(workspace)
    if not place.labels.exists():
        raise InputError(f"No round in {place.root} has asked for labels. Run a recipe with a `human` judge first.")
    name = find_recipe(name).name if name and Path(name).is_file() else name
    queue, token = LabelQueue(place.labels), token_for(host)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({brief(error)}). Give another `--port`.") from error
    waiting = queue.waiting(name)
    for batch, tally in waiting.items():
        say(f"{batch.name}, round {batch.round}: {tally.done:,} of {tally.items:,} items are done.")
    if not waiting:
        say(f"Nothing is waiting for labels{f' under the name {name}' if name else ''} now.")
    shown = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    say(f"Label at http://{shown}:{listener.getsockname()[1]}/{f'#token={quote(token)}' if token else ''}")
    try:
        uvicorn.Server(uvicorn.Config(create_app(queue, name, token), log_level="warning")).run([listener])
    except KeyboardInterrupt:
        say("Stopped. Every vote is saved.")
    return Output({}, lambda console: None)


def token_for(host: str) -> str | None:
    from rlhf_pipeline.flows.labelling.app import is_loopback

    given = os.environ.get("RLHF_LABEL_TOKEN")
    if given and (len(given) < 16 or not given.isascii() or not given.isprintable() or " " in given):
        raise InputError("RLHF_LABEL_TOKEN must be 16 or more ASCII characters, with no spaces.")
    return given or (None if is_loopback(host) else secrets.token_urlsafe(24))
