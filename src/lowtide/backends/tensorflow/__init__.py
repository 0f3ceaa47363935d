"""Captures, emits and measures steps on TensorFlow."""
