"""The gradient of a model's output with respect to its input, for data of any size."""
