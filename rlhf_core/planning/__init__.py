"""The memory, disk and time that a recipe needs."""
