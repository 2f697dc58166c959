"""Python finds these modules as deepcompile.NAME. Each imports the engine, which puts the real module in its place."""
