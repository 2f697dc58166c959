"""Spends a memory budget, in a run or ahead of one."""
