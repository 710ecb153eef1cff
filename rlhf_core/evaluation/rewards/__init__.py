"""Measuring a reward model or another judge against votes, and the gate that it must pass."""
