"""Process groups, and agreement between the ranks."""
