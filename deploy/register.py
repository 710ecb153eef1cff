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
    """Create the work pools that are missing, run `prefect deploy`, and exit with its code."""
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubernetes", action="store_true", help="Run the GPU pool's flows as Kubernetes jobs.")
    arguments = parser.parse_args()
    if not os.environ.get("PREFECT_API_URL"):
        sys.exit("Set PREFECT_API_URL to the team's Prefect server.")

    process_template = ProcessWorker.get_default_base_job_template()
    cpu_pool = WorkPoolCreate(name="rlhf-cpu", type="process", base_job_template=process_template)
    if arguments.kubernetes:
        kubernetes_template = json.loads((HERE / "kubernetes-job.json").read_text())
        gpu_pool = WorkPoolCreate(name="rlhf-gpu", type="kubernetes", base_job_template=kubernetes_template)
    else:
        gpu_pool = WorkPoolCreate(name="rlhf-gpu", type="process", base_job_template=process_template)
    with get_client(sync_client=True) as client:
        for pool in (cpu_pool, gpu_pool):
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(pool)

    deployment = subprocess.run([sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"], cwd=HERE)
    sys.exit(deployment.returncode)


if __name__ == "__main__":
    main()
