"""The engine finds the local rank under any launcher."""

import argparse

import pytest
from core.ranks.launchers import launched
from core.ranks.test_launchers import LAUNCHERS

import deepcompile


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_engine_gives_the_launchers_local_rank(launcher):
    with launched(LAUNCHERS[launcher], 1):
        parser = deepcompile.add_config_arguments(argparse.ArgumentParser())
        parser.add_argument("--local_rank", type=int, default=-1)
        assert deepcompile.comm.get_local_rank() == parser.parse_args([]).local_rank == 1
