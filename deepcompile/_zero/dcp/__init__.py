"""Speaks the protocols of torch.distributed.checkpoint (dcp). Nothing here loads until that calls a model of ours."""
