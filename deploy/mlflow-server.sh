#!/bin/sh
# MLflow on PostgreSQL, with passwords, and with its files in an S3 bucket. Arguments go to `mlflow server`.
set -eu
: "${POSTGRES_URL:?}" "${MLFLOW_S3_ENDPOINT_URL:?}" "${MLFLOW_AUTH_ADMIN_PASSWORD:?}" "${MLFLOW_FLASK_SERVER_SECRET_KEY:?}"

python - <<'PYTHON'
import os

import boto3
from botocore.config import Config

patient = Config(retries={"max_attempts": 10, "mode": "standard"})
s3 = boto3.client("s3", endpoint_url=os.environ["MLFLOW_S3_ENDPOINT_URL"], config=patient)
if "rlhf" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
    s3.create_bucket(Bucket="rlhf")
PYTHON

MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
cat > "$MLFLOW_AUTH_CONFIG_PATH" <<INI
[mlflow]
default_permission = READ
database_uri = $POSTGRES_URL/mlflow_auth
admin_username = admin
auth_cache_ttl_seconds = 60
INI
export MLFLOW_AUTH_CONFIG_PATH MLFLOW_BACKEND_STORE_URI="$POSTGRES_URL/mlflow"
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_ENABLE_AI_GATEWAY=false
exec mlflow server --app-name basic-auth --artifacts-destination s3://rlhf "$@"
