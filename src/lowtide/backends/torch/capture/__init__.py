"""Runs a step on fake tensors, and records it as a functional graph."""
