"""MLflow's traces of production: reading them, and logging those of `rlhf serve`."""
