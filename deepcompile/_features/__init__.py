"""One folder a feature. Each loads on first use, and reaches the core through the hooks in _hooks.py."""
