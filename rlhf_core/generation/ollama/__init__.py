"""Making an exported policy run in Ollama as it did in its test."""
