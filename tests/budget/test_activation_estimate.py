"""The estimate of a graph's memory, on graphs small enough to count."""

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

from deepcompile._features.budget.footprint import estimate
from deepcompile._torch import ops

ROWS, WIDTH = 64, 8
UNIT = ROWS * WIDTH * 4  # the bytes of one activation


def estimate_of(function, weights=1, train=True):
    """The function takes a batch, then square weights."""
    ops.load()
    found = []

    def partition(*args, **kwargs):
        graphs = min_cut_rematerialization_partition(*args, **kwargs)
        outputs = enumerate(graphs[1].graph.output_node().args[0])
        found.append(estimate(*graphs, [index for index, node in outputs if node is not None]))
        return graphs

    def forward(graph, _):
        found.append(estimate(graph, None))
        return graph.forward

    inputs = [
        torch.ones(ROWS, WIDTH),
        *(torch.ones(WIDTH, WIDTH, requires_grad=train) for _ in range(weights)),
    ]
    aot_function(function, forward, partition_fn=partition, decompositions=select_decomp_table())(*inputs)
    return found[0].at()


def layers(x, *weights):
    for weight in weights:
        x = (x @ weight).relu().sin()
    return x


def residual_layers(x, *weights):
    for weight in weights:
        x = x + x.sin() @ weight
    return x


def test_elementwise_chains_need_no_buffers():
    assert estimate_of(lambda x, w: (x @ w).sin().cos().exp().sum(), train=False).peak == UNIT + 4


@pytest.mark.parametrize("function", [layers, residual_layers])
def test_inference_does_not_grow_with_depth(function):
    assert estimate_of(function, 8, train=False).peak == estimate_of(function, 16, train=False).peak


def test_views_of_one_buffer_are_saved_once_and_inputs_never():
    def function(x, w):
        hidden = x @ w
        return hidden[:WIDTH] @ hidden.t()

    assert estimate_of(function).saved == UNIT + WIDTH * ROWS * 4  # and the output


def test_activations_are_freed_as_gradients_are_made():
    result = estimate_of(layers, 6)
    assert result.saved == 12 * UNIT  # each layer's matmul and output
    made, alive = zip(*result.curve, strict=True)
    assert made == tuple(WIDTH**2 * count for count in range(7))
    assert list(alive) == sorted(alive, reverse=True) and alive[-1] <= UNIT
    assert result.saved <= alive[0] == result.peak <= result.saved + UNIT
