"""CPU time to plan a save of a 70B Llama with Adam's state, as one rank of many spends it. Starts no ranks.

    python benchmarks/save_planning.py --ranks 1000 [--shards 8] [--index] [--torch]

Tensors are on the meta device. Nothing is sent, and no weight is written.
"""

import argparse
import contextlib
import pickle
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from deepcompile._features.checkpoint.dcp.ranges import range_of
from deepcompile._features.checkpoint.dcp.tensor import RangeTensor
from deepcompile._features.checkpoint.plan import offer, plan_save
from deepcompile._features.checkpoint.writer import _Files
from deepcompile._zero.config import Config
from deepcompile._zero.layout import Shard, Spec, make_layout

WIDTH, LAYERS, KEY_VALUE, FEED_FORWARD, VOCABULARY = 8192, 80, 1024, 28672, 128256
PREFIXES = ("model", "exp_avg", "exp_avg_sq")


def llama():
    layer = {
        "q_proj": (WIDTH, WIDTH),
        "k_proj": (KEY_VALUE, WIDTH),
        "v_proj": (KEY_VALUE, WIDTH),
        "o_proj": (WIDTH, WIDTH),
        "gate_proj": (FEED_FORWARD, WIDTH),
        "up_proj": (FEED_FORWARD, WIDTH),
        "down_proj": (WIDTH, FEED_FORWARD),
        "input_norm": (WIDTH,),
        "attention_norm": (WIDTH,),
    }
    shapes = {"embedding": (VOCABULARY, WIDTH)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"norm": (WIDTH,), "head": (VOCABULARY, WIDTH)}
    return [
        Spec(name, shape, (*shape[1:], 1), torch.bfloat16, block=name.rpartition(".")[0])
        for name, shape in shapes.items()
    ]


def shards_of(layout, shard):
    state, shards = SimpleNamespace(layout=layout, shard=Shard(layout, shard)), {}
    for slot, place in enumerate(layout.slots):
        shards |= {f"{prefix}.{place.name}": range_of(state, slot) for prefix in PREFIXES}
    return shards


def local_plan(shards):
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner({key: RangeTensor.of(shard) for key, shard in shards.items()})
    return planner.create_local_plan()


def plan_as_torch_does(layout, ranks):
    """What rank 0 does in dcp.save(): it unpickles every rank's blocks, deals them out, and checks them for overlap."""
    messages = [pickle.dumps(local_plan(shards_of(layout, shard))) for shard in range(layout.shards)]
    with timed("torch's planning, on rank 0"):
        plans = [pickle.loads(messages[rank % layout.shards]) for rank in range(ranks)]
        dcp.DefaultSavePlanner().create_global_plan(plans)


@contextlib.contextmanager
def timed(what):
    start = time.process_time()
    yield
    print(f"{what}: {time.process_time() - start:.1f} s", flush=True)


def write_index(plan, ranks):
    """What rank 0 does once all have written: it unpickles where each block went, and writes the index."""
    tensors = plan.index.state_dict_metadata
    blocks = [(key, chunk.offsets) for key, stored in tensors.items() for chunk in stored.chunks]
    messages = []
    for rank in range(ranks):
        name, own = f"__{rank}_0.distcp", enumerate(blocks[rank::ranks])
        results = [WriteResult(MetadataIndex(*block), 2**20, _StorageInfo(name, at << 20, 2**20)) for at, block in own]
        messages.append(pickle.dumps(results))
    with tempfile.TemporaryDirectory() as folder:
        with timed("writing the index, on rank 0"):
            _Files(folder).finish(plan.index, [pickle.loads(message) for message in messages])
        print(f"the index takes {Path(folder, '.metadata').stat().st_size / 2**20:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1000)
    parser.add_argument("--shards", type=int, help="fewer than --ranks makes replicas")
    parser.add_argument("--index", action="store_true", help="also time writing the index; needs several GB")
    parser.add_argument("--torch", action="store_true", help="also time dcp.save()'s planning; it is slow")
    args = parser.parse_args()

    specs = llama()
    shard_size = args.shards or args.ranks
    layout = make_layout(specs, Config(zero_stage=3), "cuda", shard_size, args.ranks // shard_size)
    messages = [pickle.dumps(offer(shards_of(layout, shard))) for shard in range(layout.shards)]
    with timed("planning, on each rank"):
        shards = shards_of(layout, 0)
        others = [pickle.loads(messages[rank % layout.shards]) for rank in range(1, args.ranks)]
        plan = plan_save(shards, [offer(shards), *others])
        local_plan({key: shards[key] for key in plan.keys[0]})
    blocks = sum(len(stored.chunks) for stored in plan.index.state_dict_metadata.values())
    print(f"{sum(spec.numel for spec in specs) / 1e9:.1f}B parameters, {len(shards):,} tensors, {blocks:,} blocks")
    if args.torch:
        plan_as_torch_does(layout, args.ranks)
    if args.index:
        write_index(plan, args.ranks)


if __name__ == "__main__":
    main()
