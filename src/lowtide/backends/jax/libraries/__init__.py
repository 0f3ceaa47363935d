"""What Flax and Equinox need beyond pytrees. Neither is imported unless the user has done so."""
