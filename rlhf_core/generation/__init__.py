"""Generators, which write a policy's answers."""
