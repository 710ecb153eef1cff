# One image for both servers and the workers. From the repository's root:
#   docker build --file deploy/Dockerfile --tag rlhf-pipeline .
FROM python:3.11-slim

ENV DO_NOT_TRACK=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_UPDATE_CHECK=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_UI_STATIC_DIRECTORY=/data/prefect-ui \
    HF_HOME=/data/huggingface \
    RLHF_PROJECT=/project \
    RLHF_WORKSPACE=/data/workspace

# On a GPU, torch hands some operations to Triton, which compiles C on first use.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# On Linux, PyPI's torch brings CUDA with it, and also runs without a GPU.
WORKDIR /opt/rlhf
COPY requirements.lock .
RUN pip install --no-cache-dir --constraint requirements.lock torch
COPY . .
RUN pip install --no-cache-dir --constraint requirements.lock '.[team]' \
    && useradd --create-home --uid 1000 rlhf \
    && install --directory --owner rlhf /data /project

USER 1000
WORKDIR /project
CMD ["prefect", "worker", "start", "--pool", "rlhf-cpu"]
