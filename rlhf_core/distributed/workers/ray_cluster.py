"""Connecting to a Ray cluster for the length of a stage, and starting one if the recipe names none that exists."""

import os
import secrets
import shlex
import signal
import site
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import ray
from accelerate.utils import patch_environment

from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import InputError, RlhfError, brief

REMOTE_SHELL = "ssh -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15"
SECONDS_TO_JOIN = 180
QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": "error"}


@contextmanager
def ray_cluster(settings: HardwareSettings, folder: Path) -> Iterator[None]:
    """Be connected inside the block. A cluster that is started here ends with the block, or with this process."""
    if ray.is_initialized():
        raise InputError("This process is connected to Ray already. Call `ray.shutdown()` first.")
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        with _keeping_sigterm():
            if settings.joins_a_cluster:
                _connect(settings.ray)
            else:
                environment = _private_environment(folder)
                address = _start_head(environment, is_alone=not settings.hosts)
                joining = [stack.enter_context(_node(host, address, environment, folder)) for host in settings.hosts]
                _await_nodes(settings.hosts, joining, folder)
        yield


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler through which Prefect cancels a run."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _connect(address: str | None) -> None:
    try:
        ray.init(address, **QUIET)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"No Ray cluster answers at `hardware.ray: {address}` ({brief(error)}).") from error


def _private_environment(folder: Path) -> dict[str, str]:
    """Variables that give Ray a home of its own, in which it reports nothing and finds the cluster's token."""
    home = folder / "ray-home"
    home.mkdir(mode=0o700)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # without it, Ray asks cloud metadata addresses
    token_file = home / ".ray" / "auth_token"
    token_file.parent.mkdir(mode=0o700)
    token_file.touch(mode=0o600)
    token_file.write_text(cluster_token())
    return {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}


@cache
def cluster_token() -> str:
    """Ray reads its token once in a process, so all the clusters that this one starts must share it."""
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def _start_head(environment: dict[str, str], *, is_alone: bool) -> str:
    """Start a cluster on this machine, and return its address. One that is alone stays on loopback."""
    own_address = "127.0.0.1" if is_alone else _address_on_shared_network()
    options: dict[str, Any] = {"_node_ip_address": own_address} if own_address else {}
    with patch_environment(**environment):
        context = ray.init("local", include_dashboard=False, object_store_memory=2**27, **options, **QUIET)
    return context.address_info["gcs_address"]


def _address_on_shared_network() -> str | None:
    """This machine's address on the interface that torch is told to use. None leaves the choice to Ray."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("NCCL_SOCKET_IFNAME") or ""
    addresses = psutil.net_if_addrs().get(interface, [])
    return next((entry.address for entry in addresses if entry.family == socket.AF_INET), None)


@contextmanager
def _node(host: str, address: str, environment: dict[str, str], folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Have a host join the cluster, until its standard input closes."""
    start = ["-m", "ray.scripts.scripts", "start", "--block", f"--address={address}", f"--object-store-memory={2**27}"]
    variables = [f"{name}={value}" for name, value in environment.items()]
    remote = ["env", *variables, sys.executable, "-P", "-m", "rlhf_core.runtime.tether", sys.executable, "-P", *start]
    command = [*shlex.split(os.environ.get("RLHF_SSH") or REMOTE_SHELL), host, *map(shlex.quote, remote)]
    with (folder / f"host-{host}.log").open("wb") as log:
        try:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            raise InputError(
                f"`{command[0]}` could not be started ({brief(error)}). Install it, or set RLHF_SSH."
            ) from error
    with process:
        yield process


def _await_nodes(hosts: Sequence[str], joining: Sequence["subprocess.Popen[bytes]"], folder: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_JOIN
    while sum(node["Alive"] for node in ray.nodes()) <= len(hosts):
        for host, process in zip(hosts, joining, strict=True):
            if process.poll() is not None:
                said = (folder / f"host-{host}.log").read_text(errors="replace").strip()[-300:]
                raise RlhfError(f"Ray could not be started on {host}: {said}")
        if time.monotonic() > deadline:
            raise RlhfError(f"Not every host has joined Ray in {SECONDS_TO_JOIN} s. Their logs are in {folder}.")
        time.sleep(0.2)
