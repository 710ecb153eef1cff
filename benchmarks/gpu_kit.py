"""Gather the wheels that `gpu.py` needs on a GPU machine that has torch and transformers, but no network.

    python -m pip list --format=freeze > installed.txt        # there
    python benchmarks/gpu_kit.py installed.txt --python 3.12  # here; then copy the checkout, with build/kit
    python -m pip install --no-index --no-deps --target /tmp/site build/kit/*.whl  # there
    PYTHONPATH=/tmp/site python benchmarks/gpu.py

The kit holds this project, and each package that the machine lacks at the version that is installed here.
"""

import argparse
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).resolve().parent.parent
KIT = CHECKOUT / "build" / "kit"
# A round needs MLflow's client and its SQLite store, but not its server.
SMALLER = {"mlflow": ["mlflow-skinny", "sqlalchemy", "alembic"]}
GLIBC_VERSIONS = ("2_17", "2_24", "2_27", "2_28", "2_34")


def requirements_of(package: Requirement, python: str) -> list[Requirement]:
    """What a package needs on that version of Python, with the extras that were asked of it."""
    needed = []
    for line in metadata.requires(package.name) or []:
        requirement = Requirement(line)
        environments = [{"python_version": python, "extra": extra} for extra in ("", *package.extras)]
        if requirement.marker is None or any(map(requirement.marker.evaluate, environments)):
            needed += map(Requirement, SMALLER.get(requirement.name, [line]))
    return needed


def missing_packages(installed: set[str], python: str) -> set[str]:
    """The names of the project's dependencies, direct or not, that are not among the `installed` ones."""
    missing = set()
    visited = set()
    to_visit = requirements_of(Requirement("rlhf-pipeline"), python)
    while to_visit:
        package = to_visit.pop()
        name = canonicalize_name(package.name)
        is_whole = name in installed and not package.extras
        if is_whole or (name, *package.extras) in visited:
            continue
        visited.add((name, *package.extras))
        if name not in installed:
            missing.add(name)
        to_visit += requirements_of(package, python)
    return missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("installed", type=Path, help="The other machine's packages, one on a line.")
    parser.add_argument("--python", required=True, help="The other machine's version, such as 3.12.")
    options = parser.parse_args()
    installed = {canonicalize_name(line.partition("==")[0]) for line in options.installed.read_text().split()}
    pinned = [f"{name}=={metadata.version(name)}" for name in sorted(missing_packages(installed, options.python))]

    pip = [sys.executable, "-m", "pip", "--quiet"]
    platforms = ["manylinux2014_x86_64", *(f"manylinux_{version}_x86_64" for version in GLIBC_VERSIONS)]
    target = ["--python-version", options.python, *(f"--platform={platform}" for platform in platforms)]
    subprocess.run([*pip, "download", "--no-deps", "--only-binary=:all:", *target, "--dest", KIT, *pinned], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", KIT, CHECKOUT], check=True)
    wheels = list(KIT.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.0f} MB, in {KIT}")


if __name__ == "__main__":
    main()
