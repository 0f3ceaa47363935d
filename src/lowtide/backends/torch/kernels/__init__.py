"""What ATen operators compute, along which axes, and at what price."""
