import gc
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

# These two turn the libraries' telemetry off, and so come before any test imports Prefect or MLflow.
import rlhf_pipeline.artifacts
import rlhf_pipeline.tasks  # noqa: F401
from rlhf_core.runtime.background import in_background
from rlhf_core.runtime.console import say_once
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.launch import prefect_server
from tests.commands import Command
from tests.servers import eventually

# Tests stay on the CPU, and so do the processes that they start. Only `pytest -m gpu` gets the GPUs back.
USERS_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)  # tiny models are slower on more
gc.set_threshold(20_000)  # as the `rlhf` command does
PREFECT_FOLDER = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="With `-m gpu`, run on the CPU through tests/standin_gpu.")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU or its stand-in, and runs only under `pytest -m gpu`")
    config.addinivalue_line("markers", "long: slow, and so runs in CI under `make test-long` and not under `make test`")
    if config.getoption("markexpr").strip() != "gpu":
        return
    if config.getoption("stand_in"):
        from tests.standin_gpu.patches import install

        install()
    elif USERS_GPUS is None:
        del os.environ["CUDA_VISIBLE_DEVICES"]
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = USERS_GPUS


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Start the workers' Prefect server while they are still importing, and tell each where its address will be."""
    if PREFECT_FOLDER not in node.config.stash:
        stack = ExitStack()
        node.config.add_cleanup(stack.close)
        folder = Path(stack.enter_context(TemporaryDirectory()))
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PREFECT_API_URL", raising=False)
            address = stack.enter_context(prefect_server(Workspace(folder)))
        (folder / "address").touch()
        in_background(lambda: (folder / "address").write_text(address()))
        node.config.stash[PREFECT_FOLDER] = folder
    node.workerinput["prefect_folder"] = str(node.config.stash[PREFECT_FOLDER])


def pytest_collection_modifyitems(config, items):
    """Leave out the GPU's tests unless they are asked for, and those on public reference data where that is missing."""

    def cannot_run(item):
        lacks_data = "reference_data" in item.fixturenames and not os.environ.get("RLHF_REFERENCE_DATA")
        return lacks_data or (item.get_closest_marker("gpu") and config.getoption("markexpr").strip() != "gpu")

    config.hook.pytest_deselected(items=list(filter(cannot_run, items)))
    items[:] = [item for item in items if not cannot_run(item)]


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported, and later searches for garbage need not go through them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped_in_ci((yield))


def _failed_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"No test may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs once on the CPU, and once on the GPU under the `gpu` marker."""
    return request.param


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    say_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_servers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "RLHF_WORKSPACE"):
            patch.delenv(name, raising=False)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect-home")))
        patch.setenv("PREFECT_SERVER_EPHEMERAL_ENABLED", "false")
        patch.setenv("SE_AVOID_STATS", "true")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def reference_data():
    return Path(os.environ["RLHF_REFERENCE_DATA"]).resolve(strict=True)


@pytest.fixture(scope="session")
def prefect_workspace(request, tmp_path_factory):
    if hasattr(request.config, "workerinput"):
        return Workspace(Path(request.config.workerinput["prefect_folder"]))
    return Workspace(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(scope="session")
def prefect_url(request, prefect_workspace):
    """One Prefect server for all the tests. With several workers, the process that started them runs it."""
    if hasattr(request.config, "workerinput"):
        yield eventually((prefect_workspace.root / "address").read_text)
        return
    with prefect_server(prefect_workspace) as address:
        yield address()


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """Shared, since making a database takes seconds. Each test keeps to a recipe name of its own."""
    return Workspace(tmp_path_factory.mktemp("stores") / "a workspace")


@pytest.fixture(scope="session")
def rlhf(workspace, prefect_url):
    return Command(workspace, prefect_url)
