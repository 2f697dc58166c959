"""ZeRO itself: prepare(), the layout, the ranks, sharded weights and gradients, and the step on flat parts."""
