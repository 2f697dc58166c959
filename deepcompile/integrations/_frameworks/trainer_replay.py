"""with_zero(capture=True): each micro-batch is replayed. Clipping, the update and callbacks run as ever."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

import deepcompile


def replayed(training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A captured `training_step`, which takes the trainer as its first argument."""

    @deepcompile.capture
    def micro_batch(
        model: nn.Module, is_unpadded: bool, divisor: int, inputs: Any, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        with _without_mask(model, inputs["attention_mask"]) if is_unpadded else contextlib.nullcontext():
            return training_step(model, inputs, *args, **kwargs)

    def step(trainer: Any, model: nn.Module, inputs: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if trainer.args.torch_empty_cache_steps:
            raise ValueError(
                "capture=True keeps its memory, so it can't honour torch_empty_cache_steps. Remove either."
            )
        inputs = trainer._prepare_inputs(inputs)
        # Trainer divides the loss by this, which is smaller at the end of an epoch.
        divisor = trainer.current_gradient_accumulation_steps
        return micro_batch(model, _is_unpadded(model, inputs), divisor, inputs, *args, **kwargs)

    return step


def _is_unpadded(model: nn.Module, inputs: Any) -> bool:
    """Whether the batch can do without its mask. transformers tests that itself, but can't while it is recorded."""
    mask, config = inputs.get("attention_mask"), getattr(model, "config", None)
    # Without a mask, some translators make one from the text, and position_ids would mark packed sequences.
    is_optional = not getattr(config, "is_encoder_decoder", True) and "position_ids" not in inputs
    return is_optional and isinstance(mask, Tensor) and mask.dim() == 2 and bool((mask == 1).all())


@contextlib.contextmanager
def _without_mask(model: nn.Module, mask: Tensor) -> Iterator[None]:
    """Drops this very mask from the model's calls. A loss may call the model with others too."""

    def drop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"attention_mask": None} if kwargs.get("attention_mask") is mask else kwargs

    with model.register_forward_pre_hook(drop, with_kwargs=True):
        yield
