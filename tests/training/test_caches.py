"""A warm cache is used, and never serves a graph made for another backend, stage, layout or rank."""

import os

import torch
from support import ALONE, MODES, TINY_BUCKET_MB, Oracle, assert_same, build, check, on_ranks, sgd, start
from support.models import Mlp
from torch._dynamo.utils import counters


def plain_inductor_gives_local_gradients():
    model, plain = build(Mlp), build(Mlp)
    run, expected = Oracle(model, sgd(model)), Oracle(plain, None)
    batch = run.batch(0, run.rank)
    torch.compile(model)(*batch).backward()
    plain(*batch).backward()
    assert_same(run.grads(), expected.grads())
    run.step()


def in_cache(folder, function, *args, **kwargs):
    """Call `function` as a new process would, and count the graphs that it had to compile."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    counters.clear()
    function(*args, **kwargs)
    graphs = counters["aot_autograd"]
    assert graphs["total"] > 0
    return graphs["total"] - graphs["autograd_cache_hit"]


def test_one_cache_folder_serves_plain_inductor_and_every_stage(ranks, tmp_path):
    def compilations(stage, world=2, **options):
        return sum(ranks.run(in_cache, tmp_path, check, stage, compiler="inductor", world=world, **options))

    assert sum(ranks.run(in_cache, tmp_path, plain_inductor_gives_local_gradients)) > 0
    assert compilations(ALONE) > 0
    for stage in MODES[1:]:
        compilations(stage)
    for stage in (2, 3):
        compilations(stage, world=3)
        compilations(stage, bucket_mb=TINY_BUCKET_MB)
    ranks.restart()
    assert [compilations(stage) for stage in (ALONE, 2, 3)] == [0, 0, 0]
    assert sum(ranks.run(in_cache, tmp_path, plain_inductor_gives_local_gradients)) == 0
    ranks.restart()  # torch remembers paths in the folder


@on_ranks()
def test_plain_inductor_beside_a_prepared_model_is_unaffected():
    settings = torch._inductor.config.get_config_copy(), torch._functorch.config.get_config_copy()
    run = start(2, compiler="inductor")
    run.loss(0).backward()
    plain_inductor_gives_local_gradients()
    run.step()
    assert settings == (torch._inductor.config.get_config_copy(), torch._functorch.config.get_config_copy())
