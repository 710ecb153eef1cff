"""Gives the stand-in to the workers that the product starts. Python imports it when this folder is on PYTHONPATH."""

import sys

if "rlhf_core.distributed.workers.worker" in sys.orig_argv:
    from tests.standin_gpu.patches import install

    install()
