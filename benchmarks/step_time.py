"""Time a training step of each stage beside the floor, DDP, FSDP2, SimpleFSDP and DeepSpeed's DeepCompile.

    python benchmarks/step_time.py gloo2
    python benchmarks/step_time.py nccl1 --contenders floor stage2 stage2:bucket_mb=100 --profile
    python benchmarks/step_time.py 1b --cold --profile
    python benchmarks/step_time.py 1b --contenders stage3 stage3:checkout=../older-checkout

step_ms       the median over rounds, each the mean of its steps
x_floor       step_ms over that of compiled forward and backward alone, in the same wave
host_ms       the time that Python takes to issue a step to an idle GPU
compute_ms    with --profile, the time in which the GPU runs kernels other than NCCL's
copies_ms     with --profile, the time in which it copies or fills memory without a kernel, as a fake group does
of_matmul_rate  the time that the step's matmuls need at the device's best measured rate, over step_ms
peak_mib      rank 0's tensors on a GPU; its whole process on a CPU
reserved_mib  what its CUDA allocator holds, the pools of CUDA graphs included
first_step_s  set-up, compiling and one step, while the others compile too
third_loss    the ranks' mean at the third step on one batch; meaningless for the floor and on a fake group
"""

import driver
from settings import SETTINGS, Job


def main() -> None:
    parser = driver.parser(__doc__)
    parser.add_argument("settings", nargs="+", choices=[*SETTINGS, "all"])
    args = parser.parse_args()
    bench = driver.Driver("-".join(["step_time", *args.settings]), args)
    for setting in [bench.adjust(SETTINGS[name]) for name in SETTINGS if {name, "all"} & {*args.settings}]:
        bench.run([Job(setting, contender) for contender in setting.contenders])
    bench.finish()


if __name__ == "__main__":
    main()
