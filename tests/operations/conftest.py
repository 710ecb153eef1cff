from tests.pipeline.conftest import prefect_url, rlhf, workspace  # noqa: F401
