"""Inductor's own passes drop copies and move readers. None of that may reach past a release at stage 3."""

import torch
from support import against_eager, train
from support.models import WIDTH, Model
from torch import nn


class CarriesWeights(Model):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(9, WIDTH))
        self.offset = nn.Parameter(torch.randn(1, WIDTH))
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        sliced, repeated, copied = self.position[: len(x)], self.offset.repeat(1, 1), self.matrix.clone()
        h = self.linear(x) @ copied
        torch._dynamo.graph_break()
        return (h + sliced + repeated).tanh().square().mean()


@against_eager([3], inductor=[3], model=CarriesWeights, debug=True)
def test_slices_and_copies_of_weights_outlive_their_graph(run):
    train(run)
    with torch.no_grad():
        run.record("loss", run.forward(*run.batch(0, 0)))


class Recurrent(Model):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, 3)
        self.out = nn.utils.weight_norm(nn.Linear(3, 2))

    def forward(self, x):
        return self.out(self.gru(x)[0]).square().mean()


@against_eager([3], model=Recurrent)
def test_modules_that_refer_to_their_own_weights(run):
    train(run)
