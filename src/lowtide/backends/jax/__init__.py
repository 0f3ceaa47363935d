"""Captures, emits and measures steps on JAX."""
