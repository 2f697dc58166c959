"""`loss.backward()` beside `engine.backward(loss)`, against one eager process."""

import dataclasses
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from engine.engines import batch, make_engine, micro_step, weights
from support import assert_same, build, on_ranks
from support.models import Mlp

STEPS = 4


@dataclasses.dataclass
class Outputs:
    loss: torch.Tensor
    rest: dict


class WithLogits(Mlp):
    """Its outputs are computed from each other, and one is a view."""

    def forward(self, x):
        hidden = self.first(x).tanh()
        logits = self.last(hidden[None])
        return Outputs(logits.tanh().mean() + hidden.mean(), {"logits": logits, "states": (hidden, hidden)})


def from_every_output(model, x):
    outputs = model(x)
    return outputs.loss + outputs.rest["logits"].sin().sum() + outputs.rest["states"][1].square().mean()


def from_logits_changed_in_place(model, x):
    return model(x).rest["logits"].div_(2).sin().sum()


def from_the_loss_and_changed_logits(model, x):
    outputs = model(x)
    return outputs.loss + outputs.rest["logits"].div_(2).sin().sum()


def from_two_calls(model, x):
    return model(x).loss * model(x + 1).loss


def with_a_weight_from_autograd_grad(model, x):
    outputs = model(x.requires_grad_())
    slopes = torch.autograd.grad(outputs.loss, [x, outputs.rest["logits"]], retain_graph=True)
    return outputs.loss * sum(slope.norm() for slope in slopes)


LOSSES = [from_every_output, from_two_calls]
EAGER_LOSSES = [
    *LOSSES,
    from_logits_changed_in_place,
    from_the_loss_and_changed_logits,
    with_a_weight_from_autograd_grad,
]


@pytest.mark.parametrize(("stage", "backend"), [(1, None), (3, None), (2, "eager")])
@on_ranks()
def test_a_bare_backward_is_divided_once(stage, backend):
    engine = make_engine(stage, WithLogits, gradient_accumulation_steps=STEPS, gradient_clipping=0)
    if backend:
        engine.compile(backend)
    plain = build(WithLogits)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
    for loss_of in LOSSES if backend else EAGER_LOSSES:
        for bare in ((True, False, True, False), (True,) * STEPS):
            for index in range(STEPS):
                loss = loss_of(engine, *batch(plain, index, dist.get_rank()))
                loss.backward() if bare[index] else engine.backward(loss)
                engine.step()
                for rank in range(2):
                    (loss_of(plain, *batch(plain, index, rank)) / (2 * STEPS)).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert_same(weights(engine), plain.state_dict(), loss_of.__name__)


@on_ranks()
def test_one_graph_serves_several_backwards_and_is_freed():
    engine, plain = make_engine(2, WithLogits, gradient_accumulation_steps=2), build(WithLogits)
    [x] = batch(plain, 0, 0)
    outputs = engine(x)
    outputs.loss.backward(retain_graph=True)
    outputs.loss.backward(retain_graph=True, inputs=list(engine.parameters()))
    engine.backward(outputs.loss, retain_graph=True)
    engine.step(), engine.step()
    (plain(x).loss * 3 / 2).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()])
    assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
    logits = weakref.ref(outputs.rest["logits"])
    gc.disable()
    del outputs
    gc.enable()
    assert logits() is None


@on_ranks()
def test_what_a_bare_backward_cannot_scale_is_refused():
    engine = make_engine(fp16={"enabled": True, "initial_scale_power": 4}, gradient_accumulation_steps=2)
    micro_step(engine)
    engine(*batch(engine, 0, 0)).backward()
    with pytest.raises(RuntimeError, match=r"engine.backward\(loss\).*omits the loss scale"):
        engine.step()
    engine.zero_grad()
    micro_step(engine)
    assert engine.was_step_applied()

    first, second = (make_engine(gradient_accumulation_steps=2, seed=seed) for seed in (0, 1))
    [x] = batch(first, 0, 0)
    second(x * first(x)).backward()
    second.step()
    with pytest.raises(RuntimeError, match=r"engine.backward\(loss\).*twice"):
        second.step()


@on_ranks()
def test_engine_backward_through_another_engine_divides_once():
    first, second = (make_engine(gradient_accumulation_steps=2, seed=seed) for seed in (0, 1))
    plain, [x] = build(Mlp), batch(first, 0, 0)
    for _ in range(2):
        first.backward(second(x * first(x)))
        first.step()
    build(Mlp, 1)(x * plain(x)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()])
    assert first.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
