"""A workaround for graphs that take the result of a collective which is still under way. Others never load it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._guards import TracingContext
from torch.distributed._functional_collectives import AsyncCollectiveTensor


@contextlib.contextmanager
def traced_like_their_wrappers(inputs: list[Any]) -> Iterator[None]:
    """Torch 2.13 traces an async input as the tensor inside it, which has no known shape and would get no gradient."""
    contexts = TracingContext.get().tensor_to_context
    with contextlib.ExitStack() as stack:
        for each in (
            each for each in inputs if isinstance(each, AsyncCollectiveTensor) and torch.__version__ >= "2.12"
        ):
            with torch.inference_mode(each.is_inference()):  # Dynamo has switched that off
                each.trigger_wait()
            if each in contexts:  # or it is a fake one, from an earlier compile
                contexts[each.elem] = contexts[each].inner_contexts["elem"]
            if each.requires_grad and not each.elem.requires_grad:
                stack.callback(each.elem.requires_grad_().requires_grad_, False)
        yield
