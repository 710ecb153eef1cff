"""`status`, `lineage` and `export`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from rlhf_core.console import printable
from rlhf_core.errors import InputError, brief
from rlhf_pipeline.artifacts.references import KINDS, Reference
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.display import line, show_rounds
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
    from rlhf_pipeline.artifacts.registry import Registry
    from rlhf_pipeline.artifacts.summary import summarise

    registry = Registry(place := Workspace.at(workspace))
    recipes: list[dict[str, Any]] = [
        summarise(place, each) | {"newest": [v.ref for kind in KINDS for v in registry.versions(each, kind)[-1:]]}
        for each in registry.require_names(name)
    ]

    def show(console: Console) -> None:
        if not recipes:
            line(console, f"Nothing is stored in {place.root}. `rlhf run chat` makes a start.")
        for summary in recipes:
            line(console, summary["name"])
            if summary["rounds"]:
                show_rounds(console, summary)
            line(console, f"Newest: {', '.join(summary['newest'])}\n")

    return Output({"workspace": str(place.root), "recipes": recipes}, show)


def lineage(ref: RefArgument, /, *, workspace: WorkspaceOption = None, json: JsonOption = False) -> Output:
    """Trace a version back to the files, judges and models that it was made from."""
    from rlhf_pipeline.artifacts import summary
    from rlhf_pipeline.artifacts.registry import Registry

    found = summary.lineage(Registry(Workspace.at(workspace)), ref)
    return Output(found, lambda console: console.print(_tree(found["ref"], "", found["versions"], set())))


def _tree(source: str, role: str, versions: dict[str, Any], seen: set[str]) -> Tree:
    label = f"{role}: {source}" if role else source
    if source not in versions or source in seen:
        return Tree(Text(printable(label + " (see above)" * (source in seen))))
    seen.add(source)
    settings, details = versions[source]["settings"], versions[source]["details"]
    notes = [f"{key} {details[key]}" for key in ("round", "step", "comparisons") if details.get(key)]
    notes += [f"{kind} votes {count:,}" for kind, count in details.get("voters", {}).items()]
    notes += [
        f"from {place}" for place in [settings.get("source") or (settings.get("prompts") or {}).get("source")] if place
    ]
    tree = Tree(Text(printable(f"{label} ({', '.join(notes)})" if notes else label)))
    tree.children += [_tree(ref, name, versions, seen) for name, ref in versions[source]["inputs"].items()]
    return tree


def export(
    ref: RefArgument,
    folder: Annotated[Path, Parameter(help="A new or empty folder.")],
    /,
    *,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Copy a version out. A model is a plain Hugging Face folder, with a model card."""
    import shutil

    from rlhf_core.atomic import atomic_path
    from rlhf_pipeline.artifacts.card import model_card
    from rlhf_pipeline.artifacts.models import copy_model, resolve_model
    from rlhf_pipeline.artifacts.registry import Registry

    registry, target = Registry(Workspace.at(workspace)), folder.resolve()
    version = registry.get(ref)
    if target.exists() and (not target.is_dir() or any(target.iterdir()) or target == Path.cwd()):
        raise InputError(f"{folder} is in use. Export to a new folder, so that nothing is overwritten.")
    try:
        with atomic_path(target) as draft:
            if Reference.parse(ref).kind in ("policy", "reward"):
                copy_model(resolve_model(registry, version.ref), draft)
                (draft / "README.md").write_text(model_card(Workspace.at(workspace), version.ref), encoding="utf-8")
            else:
                shutil.copytree(registry.fetch(version), draft)
    except OSError as error:
        raise InputError(f"{folder} could not be written ({brief(error)}).") from error
    original = Reference.parse(ref).alias == "champion" and "step" not in version.origin.details
    text = f"Exported {version.ref} to {target}" + ". It is the original policy: nothing has been promoted" * original
    return Output({"ref": version.ref, "path": str(target)}, lambda console: line(console, text))
