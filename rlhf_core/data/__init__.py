"""The records of prompts and votes, the readers that make them from files and tables, and splits. Loads no torch."""
