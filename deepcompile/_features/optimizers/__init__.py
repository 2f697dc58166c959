"""Optimizers other than torch's elementwise ones: owners, and the trial for coupling."""
