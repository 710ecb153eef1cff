# Both servers and a worker. There are no default passwords: docs/team.md says how to make them.
name: rlhf

x-image: &image
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  init: true

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: rlhf
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?}
  AWS_DEFAULT_REGION: us-east-1

x-project: &project ${PROJECT:?the folder with recipe.yaml}:/project:ro

x-client: &client
  <<: *image
  depends_on:
    prefect: {condition: service_healthy}
    mlflow: {condition: service_healthy}
  environment:
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
    PREFECT_UI_URL: ${PREFECT_URL:-http://localhost:4200}
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
    RLHF_MLFLOW_UI_URL: ${MLFLOW_URL:-http://localhost:5000}
    # Passed on if they are set. A key with another name goes into workers.env.
    HF_TOKEN:
    OPENAI_API_KEY:
    ANTHROPIC_API_KEY:
  env_file: [{path: workers.env, required: false}]
  shm_size: 8gb

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment: {POSTGRES_USER: rlhf, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?}"}
    volumes: [postgres:/var/lib/postgresql/data, ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro]
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1, --username, rlhf], interval: 3s, retries: 40}
    networks: [stores]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -s3 -dir=/data -volume.max=0 -master.volumeSizeLimitMB=1024
    environment: *s3-keys
    volumes: [s3:/data]
    networks: [stores]

  prefect:
    <<: *image
    command: prefect server start --host 0.0.0.0 --port 4200
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      PREFECT_API_DATABASE_CONNECTION_URL: postgresql+asyncpg://rlhf:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_UI_API_URL: /api
    ports: ["${BIND:-127.0.0.1}:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60
    networks: [default, stores]

  mlflow:
    <<: *image
    command: /opt/rlhf/deploy/mlflow-server.sh --host 0.0.0.0 --port 5000 --workers 2
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}
    environment:
      <<: *s3-keys
      POSTGRES_URL: postgresql+psycopg2://rlhf:${POSTGRES_PASSWORD:?}@postgres
      MLFLOW_S3_ENDPOINT_URL: http://s3:8333
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET:?}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:5000,${MLFLOW_HOST:-localhost:5000}
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: ${MLFLOW_URL:-http://localhost:5000}
    ports: ["${BIND:-127.0.0.1}:5000:5000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 60
    networks: [default, stores]

  # Once: docker compose run --rm register
  register:
    <<: *client
    profiles: [register]
    restart: "no"
    command: python /opt/rlhf/deploy/register.py

  cpu-worker:
    <<: *client
    command: prefect worker start --pool rlhf-cpu --limit 2 --no-create-pool-if-not-found
    volumes: [*project, cpu-worker:/data]

  gpu-worker:
    <<: *client
    profiles: [gpu]
    command: prefect worker start --pool rlhf-gpu --limit 1 --no-create-pool-if-not-found
    volumes: [*project, gpu-worker:/data]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

networks:
  stores: {internal: true}

volumes:
  postgres:
  s3:
  cpu-worker:
  gpu-worker:
