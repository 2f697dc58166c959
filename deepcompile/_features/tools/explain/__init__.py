"""explain(): what deepcompile made of a model, as text and as a page."""
