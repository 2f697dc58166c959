"""Views and casts of sharded tensors keep eager's meaning, or raise."""

import pytest
import torch
from support import against_eager, compiled, device, on_ranks, start, train
from support.models import WIDTH, Model
from torch import nn

REPLACED = r"first\.weight that have been replaced.*clone"


class Spectral(Model):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.pairs = nn.Parameter(torch.randn(WIDTH, 2))

    def forward(self, x):
        spectrum = torch.fft.fft(x) * torch.view_as_complex(self.pairs) * self.filter
        return (spectrum + self.filter.conj()).abs().mean() + (self.filter.imag * self.filter.conj().real).mean()


def record_as_real(run, label, tensors):
    """Complex tensors would be compared bit for bit."""
    run.record(label, {name: torch.view_as_real(t.clone()) if t.is_complex() else t * 1 for name, t in tensors.items()})


@against_eager([3], model=Spectral, compiler=None)
def test_complex_views_in_eager_code(run):
    run.loss(0).backward()
    record_as_real(run, "gradient", run.grads())


@against_eager([2, 3], model=Spectral, compiler=None)
def test_reading_and_editing_through_complex_views(run):
    run.loss(0).backward()
    for tensor in (run.model.filter.grad, run.model.filter.data):
        record_as_real(run, "views", {"conj": tensor.conj(), "real": tensor[1:].real, "imag": tensor.conj().imag})
        tensor.imag[2:].mul_(2)
        tensor.conj().add_(1j)
    torch.view_as_complex(run.model.pairs.data[1:]).mul_(1j)
    record_as_real(run, "gradient", run.grads())
    record_as_real(run, "weight", run.weights())


@on_ranks()
def test_views_from_before_data_was_set():
    run = start(3)
    weight = run.model.first.weight
    views = [weight.detach(), weight.t(), run.model.state_dict()["first.weight"]]
    weight.data = torch.ones(weight.shape, device=device())
    for view in views:
        with pytest.raises(RuntimeError, match=REPLACED):
            view.clone()
    double = compiled(lambda tensor: 2 * tensor)
    double(weight.detach())
    with pytest.raises(RuntimeError, match=REPLACED):
        double(views[0])


@against_eager([3], compiler=None)
def test_setting_data_to_itself_keeps_the_views(run):
    weight = run.model.first.weight
    entries = run.model.state_dict()
    weight.data = weight.data.clamp_(-0.1, 0.1)
    train(run, 1)
    run.record("entries", dict(entries))


@on_ranks()
def test_setting_the_data_of_a_view():
    run = start(3)
    entry = run.model.state_dict()["first.weight"]
    with pytest.raises(RuntimeError, match=r"view of first\.weight.*copy_"):
        entry.data = torch.ones(entry.shape, device=device())


@on_ranks(world=1)
def test_an_edit_between_an_autocast_forward_and_its_backward():
    run = start(3, compiler=None)
    with torch.autocast(device().type):
        loss = run.loss(0)
    run.model.last.weight.data.clamp_(-9, 9)  # changes nothing
    loss.backward(retain_graph=True)
    run.model.last.weight.data.zero_()
    with pytest.raises(RuntimeError, match=r"last\.weight that have been replaced"):
        loss.backward()


@against_eager([0], compiler=None)
def test_the_norm_of_a_gradient_kept_from_no_sync(run):
    with run.no_sync():
        run.loss(0).backward()
    kept = run.model.first.weight.grad
    run.record("before", kept.norm())
    run.model.first.weight.grad.mul_(3)
    run.record("after", kept.norm())
