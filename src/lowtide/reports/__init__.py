"""What a plan means, for people and for scripts."""
