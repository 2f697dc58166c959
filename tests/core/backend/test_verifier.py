"""Break a graph on purpose, through a user's pass: the verifier names the node and the parameter."""

import pytest
import torch
from support import on_ranks, start
from support.models import WIDTH, Model
from torch import nn

from deepcompile._backend import rewriter
from deepcompile.experimental import register_pass

dc = torch.ops.dc


class Positional(Model):
    """The gradient of `position` is also that of the linear layer's output."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.position = nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        return (self.linear(x) + self.position).tanh().square().mean()


def calls(module, op):
    return module.graph.find_nodes(op="call_function", target=op.default)


def bypass(module, op):
    for node in calls(module, op):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)


def take_away_sync_grad(module, context):
    bypass(module, dc.sync_grad)


def read_the_gradient_before_reduce_grad(module, context):
    for sync in calls(module, dc.sync_grad):
        sync.replace_all_uses_with(sync.args[0].args[0])


def take_away_wait_grad(module, context):
    bypass(module, dc.wait_grad)


def feed_the_reduced_value_to_the_chain_rule(module, context):
    for sync in calls(module, dc.sync_grad):
        sync.target = dc.wait_grad.default


def drop_reduce_grad(module, context):
    for sync in calls(module, dc.sync_grad):
        reduce = sync.args[0]
        reduce.replace_all_uses_with(reduce.args[0])
        module.graph.erase_node(reduce)


def reduce_twice(module, context):
    for sync in calls(module, dc.sync_grad):
        with module.graph.inserting_after(sync):
            module.graph.call_function(dc.reduce_grad.default, (sync, sync.args[0].args[1]))


def return_it_too(module, context):
    for sync in calls(module, dc.sync_grad):
        (gradient,) = [each for each in context.gradients if each.parameter == "position"]
        outputs = list(module.graph.output_node().args[0])
        outputs[gradient.output] = sync
        module.graph.output_node().args = (tuple(outputs),)


FAULTS = {
    take_away_sync_grad: r"node \w+ reads the gradient of position without sync_grad",
    read_the_gradient_before_reduce_grad: r"node \w+ reads the gradient of position without sync_grad",
    take_away_wait_grad: r"node grad_transform\w* reads the reduced gradient of [\w.]+ without wait_grad",
    feed_the_reduced_value_to_the_chain_rule: r"node \w+ feeds the reduced gradient of position to the chain rule",
    drop_reduce_grad: r"node output .* the gradient of position dropped",
    reduce_twice: r"node \w+ counts the gradient of position twice",
    return_it_too: r"node output counts the gradient of position twice",
}


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(world=1)
def test_a_broken_gradient_path_is_rejected(fault):
    run = start(2, Positional, grad_transform=torch.tanh)
    with pytest.raises(RuntimeError, match=FAULTS[fault]):
        register_pass(run.model, fault)
        run.loss(0).backward()


def take_away_wait_allgather(module):
    bypass(module, dc.wait_allgather)


def release_early(module):
    for release in calls(module, dc.release_param):
        release.args[0].append(release)


def never_release(module):
    for release in calls(module, dc.release_param):
        module.graph.erase_node(release)


GATHER_FAULTS = {
    take_away_wait_allgather: r"node \w+ reads linear\.\w+ without wait_allgather",
    release_early: r"node \w+ uses linear\.\w+ after its release",
    never_release: r"node \w+ gathers linear\.\w+, which is never released",
}


@pytest.mark.parametrize("fault", GATHER_FAULTS)
@on_ranks(world=1)
def test_a_broken_gather_is_rejected(fault):
    gather_params = rewriter.gather_params

    def broken(module, context):
        gather_params(module, context)
        fault(module)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=GATHER_FAULTS[fault]):
        patch.setattr(rewriter, "gather_params", broken)
        start(3, Positional).loss(0)
