"""Whoever says which answer is better."""
