"""Counting memory and disk from models' configurations, with no weights loaded."""
