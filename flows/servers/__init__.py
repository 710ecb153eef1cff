"""`rlhf up`: the local Prefect and MLflow servers, and the deployments on them."""
