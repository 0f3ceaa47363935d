"""PyTorch's modules as a kind of model. PyTorch is used only if the user has imported it."""
