"""Evidence for people to read: self-contained pages, their figures, and model cards."""
