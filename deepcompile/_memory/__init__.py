"""What a rank holds, and how a memory budget is spent."""
