"""Stored models and data sets, which never change once they are published."""
