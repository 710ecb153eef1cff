"""The commands `status`, `lineage` and `export`, which read what a workspace stores."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from rlhf_core.errors import InputError, brief
from rlhf_core.runtime.console import printable
from rlhf_pipeline.artifacts.store.references import KINDS, Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.display import print_line
from rlhf_pipeline.flows.cli.loop_display import show_rounds
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption

RefArgument = Annotated[str, Parameter(help="Such as `demo/policy@champion` or `demo/reward:1`.")]


def status(
    name: Annotated[str | None, Parameter(help="A recipe's name. Default: all.")] = None,
    /,
    *,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Show rounds, champions and the newest versions."""
    from rlhf_pipeline.artifacts.export.summary import labelling, summarise
    from rlhf_pipeline.artifacts.ledger.rounds import Ledger
    from rlhf_pipeline.artifacts.runs.live import live_finding
    from rlhf_pipeline.artifacts.upkeep.repairs import store_warnings
    from rlhf_pipeline.artifacts.versions.registry import Registry

    store = Workspace.at(workspace)
    registry = Registry(store)
    summaries: list[dict[str, Any]] = []
    for recipe_name in registry.require_names(name):
        newest = []
        for kind in KINDS:
            versions = registry.versions(recipe_name, kind)
            if versions:
                newest.append(versions[-1].ref)
        now = {"labelling": labelling(store, recipe_name), "warnings": store_warnings(store, recipe_name)}
        pending = Ledger(store, recipe_name).awaiting_approval()
        finding = live_finding(store, pending) if pending else ""
        summaries.append(summarise(store, recipe_name) | {"newest": newest, "live": finding or None} | now)

    def show(console: Console) -> None:
        if not summaries:
            print_line(console, f"Nothing is stored in {store.root}. `rlhf run chat` makes a start.")
        for summary in summaries:
            print_line(console, summary["name"])
            if summary["rounds"]:
                show_rounds(console, summary)
            if summary["live"]:
                print_line(console, summary["live"])
            for warning in summary["warnings"]:
                print_line(console, f"Warning: {warning}")
            for batch in summary["labelling"]:
                people = ", ".join(f"{name} {items:,}" for name, items in batch["people"].items()) or "nobody yet"
                counts = f"{batch['done']:,} of the {batch['needed']:,} items needed are done"
                print_line(console, f"Labelling now ({batch['purpose']}): {counts}. Votes: {people}.")
            print_line(console, f"Newest: {', '.join(summary['newest'])}\n")

    return Output({"workspace": str(store.root), "recipes": summaries}, show)


def lineage(ref: RefArgument, /, *, workspace: WorkspaceOption = None, json: JsonOption = False) -> Output:
    """Trace a version back to the files, judges and models that it was made from."""
    from rlhf_pipeline.artifacts.export import summary
    from rlhf_pipeline.artifacts.versions.registry import Registry

    result = summary.lineage(Registry(Workspace.at(workspace)), ref)

    def show(console: Console) -> None:
        console.print(_lineage_tree(result["ref"], role="", versions=result["versions"], drawn=set()))

    return Output(result, show)


def _lineage_tree(source: str, role: str, versions: dict[str, Any], drawn: set[str]) -> Tree:
    """Return a tree with `source` at its root and everything that it was made from below it.

    `source` is a stored version's reference, or names something outside the store, such as a file. `role` is what it
    was to its parent in the tree. `drawn` collects the versions that have been drawn, so that none is expanded twice.
    """
    label = f"{role}: {source}" if role else source
    if source in drawn:
        return _node(f"{label} (see above)")
    if source not in versions:
        return _node(label)
    drawn.add(source)

    notes = _version_notes(versions[source])
    if notes:
        label += f" ({', '.join(notes)})"
    tree = _node(label)
    for input_role, input_source in versions[source]["inputs"].items():
        tree.children.append(_lineage_tree(input_source, input_role, versions, drawn))
    return tree


def _node(label: str) -> Tree:
    return Tree(Text(printable(label)))


def _version_notes(version: dict[str, Any]) -> list[str]:
    """Return short facts to print beside a version: its round and step, its votes, and the file that it came from."""
    details = version["details"]
    notes = [f"{key} {details[key]}" for key in ("round", "step", "comparisons") if details.get(key)]
    for voter_kind, count in details.get("voters", {}).items():
        notes.append(f"{voter_kind} votes {count:,}")

    settings = version["settings"]
    prompt_settings = settings.get("prompts") or {}
    file = settings.get("source") or prompt_settings.get("source")
    if file:
        notes.append(f"from {file}")
    return notes


def export(
    ref: RefArgument,
    folder: Annotated[Path, Parameter(help="A new or empty folder.")],
    /,
    *,
    file_format: Annotated[
        Literal["transformers", "ollama"], Parameter(name="--format", help="`ollama` adds what `ollama create` needs.")
    ] = "transformers",
    adapter: Annotated[bool, Parameter(help="Write only the LoRA adapter, for PEFT.")] = False,
    push: Annotated[str | None, Parameter(help="Also upload a model to this Hub repository, as OWNER/NAME.")] = None,
    public: Annotated[bool, Parameter(help="Let that repository be public.")] = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Copy a version out. A model is a plain Hugging Face folder, with a model card."""
    from rlhf_core.runtime.atomic import atomic_path
    from rlhf_pipeline.artifacts.export.folders import add_modelfile, push_to_hub, write_version
    from rlhf_pipeline.artifacts.versions.registry import Registry

    registry = Registry(Workspace.at(workspace))
    version = registry.get(ref)
    requested = Reference.parse(ref)
    if push and requested.kind not in ("policy", "reward"):
        raise InputError(f"`--push` is for models, and {ref} holds {requested.kind}.")
    if file_format == "ollama" and (adapter or requested.kind != "policy"):
        raise InputError("`--format ollama` is for a whole policy, and takes no `--adapter`.")
    target = folder.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir()) or target == Path.cwd()):
        raise InputError(f"{folder} is in use. Export to a new folder, so that nothing is overwritten.")
    try:
        with atomic_path(target) as draft:
            write_version(registry, version, draft, adapter=adapter)
            if file_format == "ollama":
                add_modelfile(registry, version, draft)
    except OSError as error:
        raise InputError(f"{folder} could not be written ({brief(error)}).") from error

    message = f"Exported {version.ref} to {target}"
    result = {"ref": version.ref, "path": str(target)}
    if push:
        result["url"] = push_to_hub(target, push, version.ref, public=public)
        message += f" and to {result['url']}"
    was_trained = "step" in version.origin.details
    if requested.alias == "champion" and not was_trained:
        message += ". It is the original policy: nothing has been promoted"
    if file_format == "ollama":
        message += f". `ollama create {requested.name} -f {shlex.quote(str(target / 'Modelfile'))}` takes it in"
    return Output.with_message(result, message)
