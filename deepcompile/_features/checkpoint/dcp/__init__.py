"""Speaks the protocols of torch.distributed.checkpoint (dcp). A training step loads none of it.

Any other saver would take a rank's part for the whole. So a state_dict() shows parts only while dcp is among its
callers, which dcp_callers.dcp_calls() tells, and only as RangeTensors, which refuse to be pickled.
"""
