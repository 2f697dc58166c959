"""Pure data and arithmetic: where each parameter lives, and what a rank holds."""
