"""Judges that users write, as a function or as a class."""
