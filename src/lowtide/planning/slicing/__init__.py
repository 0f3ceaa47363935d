"""Chooses which tensors are sliced for a budget, and into how many slices."""
