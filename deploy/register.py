"""Make the two work pools on the server in PREFECT_API_URL, and register the deployments of prefect.yaml."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import rlhf_pipeline.tasks  # noqa: F401  (turns Prefect's telemetry off)

HERE = Path(__file__).resolve().parent


def main() -> None:
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubernetes", action="store_true", help="Run the GPU pool's flows as Kubernetes jobs.")
    process = "process", ProcessWorker.get_default_base_job_template()
    kubernetes = "kubernetes", json.loads((HERE / "kubernetes-job.json").read_text())
    pools = {"rlhf-cpu": process, "rlhf-gpu": kubernetes if parser.parse_args().kubernetes else process}
    if not os.environ.get("PREFECT_API_URL"):
        sys.exit("Set PREFECT_API_URL to the team's Prefect server.")
    with get_client(sync_client=True) as client:
        for name, (kind, template) in pools.items():
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=template))
    sys.exit(subprocess.run([sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"], cwd=HERE).returncode)


if __name__ == "__main__":
    main()
