"""DeepSpeed's modules load on first use, so each way to import one must work as a program's first line."""

import sys

import pytest
from usage.commands import run


@pytest.mark.parametrize(
    "program",
    [
        "from deepcompile.ops.adam import FusedAdam; import torch; FusedAdam([torch.ones(1, requires_grad=True)])",
        "import deepcompile.comm; assert not deepcompile.comm.is_initialized()",
    ],
    ids=["ops.adam", "comm"],
)
def test_an_import_in_a_fresh_process(program):
    run(sys.executable, "-c", program)
