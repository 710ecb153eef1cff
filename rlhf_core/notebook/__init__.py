"""What the functions of `rlhf_core.api` take and return."""
