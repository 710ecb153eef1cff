"""From a source's bytes to its rows."""
