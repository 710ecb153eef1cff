"""MLflow runs: metrics, tables, checkpoints and the stages' evidence."""
