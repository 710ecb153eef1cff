import os
from pathlib import Path

import pytest
import torch

# These two turn the libraries' telemetry off, and so come before any test imports Prefect or MLflow.
import rlhf_pipeline.artifacts
import rlhf_pipeline.tasks  # noqa: F401

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # benchmarks/gpu.py checks the GPU
torch.set_num_threads(1)  # tiny models are slower on more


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
