"""Whatever number or text an option gets, a refusal is quick and short, and states the limit."""

import contextlib
import math
import os
from datetime import timedelta
from unittest import mock

import numpy
import pytest
from support import (
    on_ranks,
)
from support.models import Mlp

import deepcompile

HUGE, LONG = 10**5000, "x" * 10**6


@contextlib.contextmanager
def refused(match):
    with pytest.raises((ValueError, RuntimeError), match=match) as caught:
        yield
    assert len(str(caught.value)) < 5000


OPTIONS = {
    "bucket": ("bucket_mb", 1e308, r"at most 1e\+12"),
    "whole bucket": ("bucket_mb", HUGE, r"at most 1e\+12"),
    "stage": ("zero_stage", HUGE, "0, 1, 2, 3 or"),
    "dtype": ("param_dtype", LONG, "one of"),
    "pattern": ("keep_fp32", [LONG], "at most 1,000 characters"),
    "group": ("process_group", LONG, "a process group"),
}


@pytest.mark.parametrize("case", OPTIONS)
@on_ranks(1, cpu=True)
def test_prepares_options(case):
    option, value, limit = OPTIONS[case]
    with refused(f"{option} must be .*{limit}"):
        deepcompile.prepare(Mlp(), None, **{option: value})


@on_ranks(1, cpu=True, group=False)
def test_init_distributeds_options():
    for timeout in (1e30, HUGE, math.nan, math.inf, -1, 0, "60", timedelta.max, timedelta(seconds=-1)):
        with refused(r"timeout must be .*from 0.001 to 1e\+09"):
            deepcompile.init_distributed("gloo", timeout=timeout)
    with refused("dist_backend must be"):
        deepcompile.init_distributed(LONG)
    for size in ("9" * 10_000, "1000000000"):
        with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=size), refused("WORLD_SIZE.*at most"):
            deepcompile.init_distributed("gloo")
    deepcompile.init_distributed("gloo", timeout=numpy.int64(10**9))
