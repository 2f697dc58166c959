"""Other libraries' interfaces, built on the public names of deepcompile alone."""
