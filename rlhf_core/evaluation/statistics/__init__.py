"""Intervals, tests and fits. They know nothing of models."""
