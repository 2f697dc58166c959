"""The example, against one eager process that has whole sequences."""

import contextlib
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.tensor.debug
from support import assert_same, build, device, on_ranks, sgd
from torch.distributed.tensor import DTensor, Shard
from usage.commands import EXAMPLES

import deepcompile


def ring_attention_on_a_cpu():
    """Torch lists only CUDA's kernels for its ring, which runs just as well on the CPU's."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as torchs

    def handler(ring):
        def handle(op, args, kwargs):
            named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            mesh, given = named["query"].device_mesh, {"dropout_p": 0.0, "is_causal": False} | named
            local = {name: getattr(value, "_local_tensor", value) for name, value in given.items()}
            more = {"grad_out_name": "grad_out"} if "grad_out" in local else {}
            results = ring(mesh.get_group(), 2, op, **local, **more)
            return tuple(DTensor.from_local(each.contiguous(), mesh, [Shard(2)]) for each in results)

        return handle

    aten = torch.ops.aten
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    rings = {forward: torchs._templated_ring_attention, backward: torchs._templated_ring_attention_backward}
    return mock.patch.dict(torchs.custom_ops, {op: handler(ring) for op, ring in rings.items()})


@on_ranks(4)
def test_the_example_matches_whole_sequences():
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        import context_parallel as example

    shape = example.Shape(width=32, layers=2, heads=2, feed_forward=24, vocabulary=23, context=128)
    plain, model = (build(lambda: example.Llama(shape)) for _ in range(2))
    optimizer, sequences = sgd(plain), dist.get_world_size() // example.RANKS_PER_SEQUENCE
    for step in range(2):
        for number in range(sequences):
            (plain(*(each.to(device()) for each in example.batch(shape, step, number))) / sequences).backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.distributed.tensor.debug._clear_sharding_prop_cache()
    with ring_attention_on_a_cpu() if device().type == "cpu" else contextlib.nullcontext():
        example.train(model, sgd(model), 2, options={"compiler": "eager"})
    assert_same(deepcompile.full_state_dict(model), dict(plain.state_dict()))
