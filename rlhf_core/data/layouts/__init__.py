"""The layouts of preference files: which columns a row has, and what they say."""
