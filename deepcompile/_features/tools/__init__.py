"""explain(), and the deepcompile command."""
