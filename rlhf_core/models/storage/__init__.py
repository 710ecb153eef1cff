"""Models as files: finding, loading and saving them, whole or as adapters."""
