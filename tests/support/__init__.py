"""The harness: a pool of ranks (the `ranks` fixture) and the eager oracle.

    def two_backwards(run):  # runs twice: as the oracle, then with deepcompile
        for step in range(3):
            run.loss(step).backward()
            run.loss(step + 10).backward()
            run.step()  # records whole gradients and weights, steps, zeroes

    @pytest.mark.parametrize("stage", MODES)
    def test_two_backwards(ranks, stage):
        ranks.run(check, stage, two_backwards, world=3)

`ranks.run(function, *args, world=2)` calls any module-level function on each rank and returns the results.
There, `device()` is the rank's device, `start(stage)` a prepared and compiled model, and `assert_same`
compares dicts of tensors. `pytest --device cuda` runs the same tests over NCCL on one GPU; tests marked `gpu`
always do, and the `cpu_ranks` fixture never does.

`@against_eager()` on a loop, and `@on_ranks()` on any test, say the same in fewer lines.

Give a case only the stages that can differ in it. Stage 0 has plain gradients, and stages 1 to 3 sharded ones; stage 1
differs from 2 in `no_sync`; stage 3 alone shards weights, and has graphs of its own. Compiling is most of the time, so
pass `compiler=None` where the graph is beside the point. `launch/test.sh --quick` runs tests/core, less what is marked
`slow`. Nothing in that folder may use a feature.
"""

from support.decorators import against_eager, by_shapes_alone, on_ranks
from support.oracle import (
    ALONE,
    MODES,
    STAGES,
    TINY_BUCKET_MB,
    Oracle,
    Subject,
    assert_same,
    assert_same_records,
    build,
    check,
    compiled,
    sgd,
    snapshot,
    start,
    train,
)
from support.pool import RankError, device

__all__ = [
    "ALONE",
    "MODES",
    "STAGES",
    "TINY_BUCKET_MB",
    "Oracle",
    "RankError",
    "Subject",
    "against_eager",
    "assert_same",
    "assert_same_records",
    "build",
    "by_shapes_alone",
    "check",
    "compiled",
    "device",
    "on_ranks",
    "sgd",
    "snapshot",
    "start",
    "train",
]
