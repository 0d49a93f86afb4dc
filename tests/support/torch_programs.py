"""Small modules of PyTorch, and their comparison with dimc on a ragged batch."""

import numpy as np
import torch
from torch import nn
from torch.export import Dim

import dimc
from dimc.pytorch import dynamic_recurrence
from tests.support.suite import load


class Program(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, each in modules.items():
            self.add_module(name, each)

    def forward(self, x):
        return self.function(self, x) if self._modules else self.function(x)


def examples(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, *shape, generator=generator) for shape in shapes]


def exported(model, example, dynamic=(1,)):
    with dynamic_recurrence():
        return torch.export.export(model.eval(), (example,), dynamic_shapes=[dict.fromkeys(dynamic, Dim.DYNAMIC)])


def assert_agrees(model, inputs, dynamic=(1,), backend="numpy"):
    program = exported(model, inputs[0], dynamic)
    ours = dimc.interpret(program) if backend == "numpy" else load(dimc.compile(program, target=backend))
    rows = ours.forward(x=[each[0].numpy() for each in inputs]).rows("output")
    for row, x in zip(rows, inputs, strict=True):
        expected = model(x).detach().numpy()
        expected = expected[0] if expected.shape[:1] == (1,) else expected
        assert row.shape == expected.shape
        np.testing.assert_allclose(row, expected, atol=1e-4, rtol=1e-4)
