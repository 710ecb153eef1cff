"""Reaching MLflow and the workspace's folder, with one writer at a time."""
