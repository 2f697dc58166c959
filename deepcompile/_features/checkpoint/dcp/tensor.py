"""A tensor of the true shape that tells dcp which blocks of it this rank holds."""

from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from ...._torch import compat, dcp_callers
from ...._zero.layout import with_own_storage
from .ranges import Block, FlatRange

aten = torch.ops.aten


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "this tensor from get_state_dict() holds only this rank's part, for dcp.save(), dcp.load() and "
        "set_state_dict(). For whole tensors, pass options=StateDictOptions(full_state_dict=True) on every rank."
    )


class RangeTensor(Tensor):
    """It can be saved, loaded, copied and moved, which is all that dcp and its stagers do. Anything else raises."""

    held: FlatRange
    shards: int  # the ranks that have the whole tensor between them
    make_whole: Callable[[FlatRange], Tensor]  # from each rank's range; collective
    is_loading: bool

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(held: FlatRange, shards: int = 1, make_whole: Any = _refuse, device: Any = None) -> "RangeTensor":
        dtype, device = held.values.dtype, device or held.values.device
        tensor = compat.make_wrapper_subclass(RangeTensor, held.shape, dtype=dtype, device=device)
        tensor.__dict__ = {"held": held, "shards": shards, "make_whole": make_whole, "is_loading": False}
        return tensor

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        """Lists the blocks to save. It runs before any file is touched, so it refuses a save that would lose some."""
        if self.shards > 1 and ((dcp_callers.saving_ranks() or self.shards) < self.shards):
            raise RuntimeError(
                f"{fqn} is spread over {self.shards} ranks, so all of them must save it together. Leave out no_dist "
                "and use_collectives, and pass a process_group that has them all."
            )
        if self.shards > 1 and dcp_callers.saves_safetensors():
            raise RuntimeError(
                f"a rank may hold several blocks of {fqn}, and torch's safetensors writers keep only one. Save in "
                "torch's default format, or write deepcompile.full_state_dict() with safetensors."
            )
        self.is_loading, properties = False, TensorProperties(self.dtype)
        data = [TensorWriteData(chunk, properties, self.shape) for chunk in _chunks(self.held.blocks())]
        return [
            WriteItem(MetadataIndex(fqn, each.chunk.offsets), WriteItemType.SHARD, tensor_data=each) for each in data
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        """Lists the blocks to load."""
        self.is_loading = True
        return _chunks(self.held.targets())

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        if self.is_loading:  # targets may overlap, so an offset doesn't name a block
            return self.held.targets()[index.index][1]
        # Torch's writer clones a block that has a larger storage, and keeps each clone to the end.
        return with_own_storage(dict(self.held.current().blocks())[index.offset])

    def own_part(self, part: slice, stride: tuple[int, ...]) -> Tensor:
        """The elements in this range of the memory of a tensor with these strides. Shard.of_param() asks for them."""
        if not self.held.is_range(part, stride):
            raise RuntimeError(
                "this state dict comes from a model that is sharded in another way. Take it with "
                "options=StateDictOptions(full_state_dict=True), or go through dcp.save() and dcp.load()."
            )
        return self.held.current().values

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], {key: value for key, value in (kwargs or {}).items() if key != "memory_format"}
        if op is aten.copy_.default and isinstance(args[1], RangeTensor):
            return args[1]._copy_into(first, *args[2:])
        if op in (aten.detach.default, aten.alias.default):
            return cls.of(first.held, first.shards, first.make_whole, first.device)
        if op in (aten.clone.default, aten._to_copy.default):
            held = first.held.current()
            return cls.of(held.holding(op(held.values, **kwargs)), first.shards, first.make_whole)
        if op is aten.zeros_like.default or (op is aten.new_empty.default and torch.Size(args[1]) == first.shape):
            make = torch.zeros if op is aten.zeros_like.default else torch.empty
            values = make(len(first.held.values), **{"dtype": first.dtype, "device": first.device} | kwargs)
            return cls.of(first.held.holding(values), first.shards, first.make_whole)
        _refuse()

    def _copy_into(self, target: Tensor, non_blocking: bool = False) -> Tensor:
        """Copies a range into its like, or the whole into a plain tensor, which is collective."""
        if not isinstance(target, RangeTensor):
            return target if self.held.is_view_of(target) else target.copy_(self.make_whole(self.held))
        if type(target.held) is not FlatRange or target.held.place != self.held.place:
            _refuse()
        target.held.values.copy_(self.held.current().values, non_blocking)
        return target

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"RangeTensor(size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    __reduce_ex__ = __dlpack__ = untyped_storage = _refuse


def _chunks(blocks: Iterable[Block]) -> list[ChunkStorageMetadata]:
    return [ChunkStorageMetadata(offsets, values.shape) for offsets, values in blocks]


# dcp.async_save() may hand its copies to a process of its own. No other pickler gets them.
ForkingPickler.register(RangeTensor, lambda tensor: (RangeTensor.of, (tensor.held, tensor.shards)))
