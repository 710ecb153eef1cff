"""Changing the store by hand, repairing it, and freeing its disk."""
