"""The `rlhf` command. Commands import what is heavy only when they run, so that the light ones start at once."""
