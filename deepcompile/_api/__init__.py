"""prepare(), what surrounds a compiled graph, and what a training loop calls."""
