"""The files from which MLflow learns what a stored model needs, and builds an environment to serve it in."""

import json
import platform
from importlib import metadata

import yaml
from packaging.version import Version

from rlhf_core.credentials import hide_secrets
from rlhf_pipeline.artifacts.versions.hashing import ENVIRONMENT_FILES, ENVIRONMENT_HEADING

PACKAGE = "rlhf-pipeline"
# Their versions can change a model's answers. The package brings in the rest.
PINNED = ("mlflow", "torch", "transformers", "tokenizers", "peft")


def environment_files() -> dict[str, str]:
    """The text of each file, by its name, for what is installed now."""
    requirements = [_own_requirement()]
    for name in PINNED:
        for installed in metadata.distributions(name=name):
            requirements.append(f"{name}=={Version(installed.version).public}")
            break
    python = platform.python_version()
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": requirements}
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
    texts = ["\n".join(requirements) + "\n", yaml.safe_dump(virtualenv), yaml.safe_dump(conda)]
    return {name: ENVIRONMENT_HEADING + text for name, text in zip(ENVIRONMENT_FILES, texts, strict=True)}


def _own_requirement() -> str:
    """This package, from where it was installed. By its name alone, pip might fetch someone else's from an index."""
    installed = metadata.distribution(PACKAGE)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin:
        return f"{PACKAGE}=={installed.version}"
    url = hide_secrets(origin["url"])
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return f"{PACKAGE} @ {url}"
