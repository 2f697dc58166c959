"""Whatever number, text or file a user gives, the answer is quick and short, and a refusal states the limit."""

import contextlib
import json
import os

import numpy
import pytest
from core.zero.test_option_limits import HUGE, LONG, refused
from engine.engines import make_engine
from support import check, on_ranks
from support.models import Mlp
from tools import jobs

import deepcompile
from deepcompile._features.checkpoint.api import export
from deepcompile._features.checkpoint.manifest import MANIFEST
from deepcompile._features.tools.cli import main
from deepcompile.integrations._deepspeed.config import Settings


def sparse(file, size=8 * 2**30):
    file.touch()
    os.truncate(file, size)


OPTIONS = {
    "digits": ("memory_budget", "1" * 100_000 + "!", "at most 100 characters"),
    "budget": ("memory_budget", -HUGE, "a number of bytes"),
    "shards": ("shard_size", HUGE, "at most 1,048,576"),
}


@pytest.mark.parametrize("case", OPTIONS)
@on_ranks(1, cpu=True)
def test_the_features_options(case):
    option, value, limit = OPTIONS[case]
    with refused(f"{option} must be .*{limit}"):
        deepcompile.prepare(Mlp(), None, **{option: value})


@on_ranks(cpu=True)
def test_numpys_numbers_and_those_at_the_limits_work():
    whole = {"shard_size": numpy.int32(2), "memory_budget": numpy.int64(2**30), "cast_inputs": numpy.True_}
    check(numpy.int64(3), compiler=None, bucket_mb=numpy.float32(0.5), **whole)
    for size in (1e12, 1e-300):
        check(3, compiler=None, bucket_mb=size, memory_budget=HUGE)
    settings = Settings({"train_batch_size": numpy.int64(8), "zero_optimization": {"reduce_bucket_size": 1e200}}, 2)
    assert type(settings["train_batch_size"]) is int
    deepcompile.prepare(Mlp(), None, **settings.prepare_keywords())


CONFIGS = {
    "power": ({"fp16": {"enabled": True, "initial_scale_power": 10**12}}, "initial_scale_power .*at most 127"),
    "scale": ({"fp16": {"enabled": True, "loss_scale": 1e200}}, "loss_scale .*at most"),
    "batch": ({"train_batch_size": HUGE}, r"train_batch_size .*at most 1e\+300"),
    "many keys": ({f"key_{number}": 1 for number in range(18_000)}, "only the first 20"),
    "long key": ({LONG: 1}, "is not a known key"),
    "long type": ({"optimizer": {"type": LONG}}, "is not supported"),
    "long rate": ({"optimizer": {"type": "SGD", "params": {"lr": LONG}}}, "Can't build SGD"),
    "long name": ({"optimizer": {"type": "SGD", "params": {LONG: 1}}}, "takes no"),
    "nan rate": ({"optimizer": {"type": "SGD", "params": {"lr": "nan"}}}, "params.lr must be a number"),
}


@pytest.mark.parametrize("case", CONFIGS)
@on_ranks(1, cpu=True)
def test_the_engines_config(case):
    keys, message = CONFIGS[case]
    with refused(message):
        make_engine(**keys)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan JOB --world-size 1000000000 --shard-size 7", "at most 1,048,576"),
        ("plan JOB --world-size 1000000 --shard-size 7", "does not divide"),
        ("plan JOB --world-size DIGITS", "at most 1,048,576"),
        ("plan JOB --world-size 2 --memory-budget DIGITS!", "--memory-budget"),
        ("plan DIGITS.py:job --world-size 2", "there is no file"),
        ("check JOB --ranks 100000 --tolerance 0", "at most 64"),
        ("export DIGITS out.pt", "at most 4,096 characters"),
    ],
)
def test_the_command(capsys, arguments, message):
    assert main(arguments.replace("JOB", f"{jobs.__file__}:noisy").replace("DIGITS", "1" * 100_000).split()) == 2
    error = capsys.readouterr().err
    assert message in error and len(error) < 2000


def test_a_huge_manifest(tmp_path):
    sparse(tmp_path / MANIFEST)
    for call in (deepcompile.load, deepcompile.save, lambda path, *_: export(path, tmp_path / "out.pt")):
        with refused("larger than 256 MiB"):
            call(tmp_path, Mlp(), None)


def test_a_data_file_of_another_size_is_not_read(tmp_path):
    deepcompile.save(tmp_path, Mlp(), None)
    sparse(next(tmp_path.rglob("rank0.pt")), 2**40)
    with refused(r"rank0\.pt is damaged"):
        deepcompile.load(tmp_path, Mlp(), None)


def test_a_bad_safetensors_index(tmp_path):
    (tmp_path / "part.safetensors").touch()
    index = tmp_path / "model.safetensors.index.json"
    for name in (7, LONG):
        index.write_text(json.dumps({"weight_map": {"first.weight": name}}))
        with refused("is damaged: 'weight_map'"):
            deepcompile.load(tmp_path, Mlp(), None)
    sparse(index)
    with refused("larger than 256 MiB"):
        deepcompile.load(tmp_path, Mlp(), None)


def test_a_leftover_ticket_that_names_too_many_ranks(tmp_path):
    (data := tmp_path / f"data-{'0' * 16}").mkdir()
    (data / "rank5.pt").touch()
    (tmp_path / f".deepcompile-{data.name}-{10**12}.saving").touch()
    deepcompile.save(tmp_path, Mlp(), None)
    assert not data.exists() and len(os.listdir(tmp_path)) == 2


@on_ranks(1, cpu=True)
def test_the_engines_paths(tmp_path):
    engine = make_engine()
    sparse(tmp_path / "latest")
    with refused("latest is larger than 4 KiB"):
        engine.load_checkpoint(tmp_path)
    for call in (engine.save_checkpoint, engine.load_checkpoint):
        with refused("at most 4,096 characters"):
            call(tmp_path, LONG)
    with contextlib.chdir(tmp_path):
        for call in (engine.save_checkpoint, engine.load_checkpoint, engine.save_16bit_model):
            with refused("is a URL"):
                call("s3://bucket/run")
