"""The only code that talks to MLflow: versions, aliases, lineage, the ledger and metrics."""

import os

# MLflow reads these when it is imported. They turn off its telemetry, its downloads and its chatter.
os.environ.setdefault("DO_NOT_TRACK", "true")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "1")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# MLflow would repeat any request, even one that creates something. `outages.py` repeats only what is safe to repeat.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
# A server answers an upload only once it has passed the whole file on, and a checkpoint's can have tens of gigabytes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "900")
# Files go through the tracking server, so that a worker needs no route to the object store behind it.
os.environ.setdefault("MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD", "false")
os.environ.setdefault("MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD", "false")
