import gc
import os
from pathlib import Path

import pytest
import torch

# These two turn the libraries' telemetry off, and so come before any test imports Prefect or MLflow.
import rlhf_pipeline.artifacts
import rlhf_pipeline.tasks  # noqa: F401
from rlhf_core.console import say_once

# Tests stay on the CPU, and so do the processes that they start. Only `pytest -m gpu` gets the GPUs back.
USERS_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)  # tiny models are slower on more
gc.set_threshold(20_000)  # as the `rlhf` command does


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and runs only under `pytest -m gpu`")
    config.addinivalue_line("markers", "long: too slow for CI, and runs under `make test-long`")
    if config.getoption("markexpr").strip() != "gpu":
        return
    if USERS_GPUS is None:
        del os.environ["CUDA_VISIBLE_DEVICES"]
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = USERS_GPUS


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `pytest -m gpu`")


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
    folder = os.environ.get("RLHF_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("RLHF_REFERENCE_DATA does not name a folder with the public reference data")
    return Path(folder).resolve()
