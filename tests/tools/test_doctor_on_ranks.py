"""`doctor` under torchrun: the link, and every stage against eager."""

import contextlib
import io
import os
import re
from unittest import mock

import torch.distributed as dist

from deepcompile._features.tools.cli import doctor, doctor_stages, main


def run_doctor(**environment):
    """The exit status and the lines of output. The pool's ranks keep their group."""
    with (
        mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test", **environment),
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return main(["doctor"]), [" ".join(line.split()) for line in output.getvalue().splitlines()]


def test_rank_0_reports_the_link_and_every_stage(ranks):
    (status, lines), other = ranks.run(run_doctor)
    assert status == 0 and other == (0, [])
    assert [line.split()[1:3] for line in lines[-5:]] == [[stage, "ok"] for stage in ("0", "1", "2", "3", "auto")]
    rates = [float(found[1]) for line in lines if (found := re.search(r"inside a node: (\S+) GB/s", line))]
    assert len(rates) == 2 and min(rates) <= float(re.search(r"plan --link (\S+)", lines[-6])[1]) <= max(rates)


def on_nodes_of_two():
    with mock.patch.object(doctor_stages, "STAGES", ()):
        return run_doctor(GROUP_RANK=str(dist.get_rank() // 2))


def test_several_nodes_get_both_levels(ranks):
    status, lines = ranks.run(on_nodes_of_two, world=4)[0]
    assert status == 0 and [line.partition(":")[0] for line in lines if "GB/s" in line] == [
        f"{kind} ok {where}" for where in ("inside a node", "across nodes") for kind in ("all-gather", "reduce-scatter")
    ]


def with_a_faulty_rank():
    """At stage 0, rank 1's last update decays the weights a tenth too much, which rank 0 can't see."""
    prepare = doctor_stages.prepare

    def faulty(model, optimizer, zero_stage, **options):
        prepare(model, optimizer, zero_stage=zero_stage, **options)
        factors = [1.1] + [1] * (doctor_stages.STEPS - 1)
        if zero_stage == 0 and dist.get_rank() == 1:
            group = optimizer.param_groups[0]
            optimizer.register_step_pre_hook(lambda *_: group.update(weight_decay=0.01 * factors.pop()))

    with mock.patch.multiple(doctor_stages, prepare=faulty, STAGES=(0, 1)):
        return run_doctor()


def test_a_mismatch_on_one_rank_fails_all(ranks):
    (status, lines), other = ranks.run(with_a_faulty_rank)
    assert status == 1 and other == (1, [])
    assert lines[-2].startswith("stage 0 MISMATCH on rank 1, the update of") and lines[-1].startswith("stage 1 ok")


def without_a_compiler_on_rank_1():
    with mock.patch.object(doctor, "_runtime", lambda: ("runtime", "ok", "built")):
        return run_doctor(**{"CXX": "no-such-compiler"} if dist.get_rank() else {})


def test_what_another_rank_lacks_is_reported(ranks):
    (status, lines), other = ranks.run(without_a_compiler_on_rank_1)
    assert status == 1 and other == (1, [])
    assert lines[-1].startswith("compiler MISSING on rank 1: 'no-such-compiler'")
