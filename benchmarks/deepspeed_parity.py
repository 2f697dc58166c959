"""Runs examples/deepspeed_style.py under DeepSpeed and under deepcompile, and compares the loss curves.

    pip install deepspeed==0.20.3
    python benchmarks/deepspeed_parity.py --stages 0 1 2 3

The two scripts differ in the import line alone. DeepSpeed runs eagerly, and deepcompile with Inductor.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
IMPORT = "import deepcompile as deepspeed"


def curve(script, config, ranks, *flags):
    """Step number to loss and learning rate, on rank 0."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, script, "--deepspeed_config", config, *flags]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = re.findall(r"^step (\d+) loss (\S+) lr (\S+)$", result.stdout, re.MULTILINE)
    if result.returncode or not lines:
        sys.exit(f"{script} failed:\n{result.stdout[-2000:]}\n{result.stderr[-6000:]}")
    return {int(step): (float(loss), float(rate)) for step, loss, rate in lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", type=Path, default=EXAMPLES / "ds_config.json", help="plain JSON")
    parser.add_argument("--stages", type=int, nargs="+", default=[2])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tolerance", type=float, default=1e-4, help="largest relative difference in loss")
    args = parser.parse_args()

    ours = EXAMPLES / "deepspeed_style.py"
    assert IMPORT in ours.read_text()
    agree = True
    with tempfile.TemporaryDirectory() as folder:
        theirs, config = Path(folder, "under_deepspeed.py"), Path(folder, "ds_config.json")
        theirs.write_text(ours.read_text().replace(IMPORT, "import deepspeed"))
        for stage in args.stages:
            settings = json.loads(args.config.read_text())
            settings.setdefault("zero_optimization", {})["stage"] = stage
            config.write_text(json.dumps(settings))
            expected, actual = (
                curve(theirs, config, args.ranks, "--no-compile"),
                curve(ours, config, args.ranks),
            )
            if expected.keys() != actual.keys():
                sys.exit(f"stage {stage}: only one of the two applied steps {expected.keys() ^ actual.keys()}")
            differences = [abs(actual[step][0] / loss - 1) for step, (loss, _) in expected.items()]
            same_rates = all(actual[step][1] == rate for step, (_, rate) in expected.items())
            first, last = min(expected), max(expected)
            print(
                f"stage {stage}, steps {first} to {last}: "
                f"DeepSpeed {expected[first][0]:.6f} to {expected[last][0]:.6f}, "
                f"deepcompile {actual[first][0]:.6f} to {actual[last][0]:.6f}, "
                f"largest relative difference {max(differences):.1e}, same learning rates: {same_rates}",
                flush=True,
            )
            agree &= same_rates and all(difference <= args.tolerance for difference in differences)
    sys.exit(0 if agree else "The curves differ.")


if __name__ == "__main__":
    main()
