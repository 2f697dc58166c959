"""Graph passes: one a file, and one signature. rewriter.py has their order."""
