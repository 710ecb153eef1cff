"""What a round's stages share: the recipe's models and judges, its gold, and its limits on length and calls."""
