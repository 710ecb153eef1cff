"""Estimating the memory and the disk that a recipe needs, from its models' configurations alone."""
