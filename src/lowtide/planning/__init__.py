"""Graph + budget -> Schedule. Knows no framework."""
