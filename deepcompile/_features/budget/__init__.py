"""memory_budget and recompute: spends a budget, in a run or ahead of one."""
