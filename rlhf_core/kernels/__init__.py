"""Attention without padding, the fused output layer, norms and matrix products."""
