"""Production logs: what each tool exports, and the prompts and votes in it."""
