"""`deepcompile run` gives unedited scripts the results of their own DDP."""

import contextlib
import io
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import assert_same, build, device, on_ranks
from support.pretrained import decoder, encoder, tied
from test_trl import data, tokenizer
from trainers import fresh_accelerate
from usage import commands

from deepcompile._features.tools.cli import main, run

SCRIPTS = Path(__file__).with_name("scripts")
SETTINGS = {
    "max_steps": 4,
    "save_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 0.01,
    "bf16": False,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def launch(flags, *command, **environment):
    """Runs a script on this rank of the pool, by itself if `flags` is None. Returns what deepcompile has said."""
    fresh_accelerate()
    command, errors = list(map(str, command)), io.StringIO()
    with (
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch.object(sys, "argv", command[command[0] == "-m" :]),
        mock.patch.dict(os.environ, environment, ACCELERATE_DYNAMO_BACKEND="no" if flags is None else "aot_eager"),
        contextlib.redirect_stderr(errors),
    ):
        if flags is not None:
            assert main(["run", *flags.split(), *command]) == 0, errors.getvalue()
        elif command[0] == "-m":
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    dist.barrier()
    return [line for line in errors.getvalue().splitlines() if line.startswith("deepcompile: took")]


def pretrained(folder, model=tied):
    if dist.get_rank() == 0:
        build(model).save_pretrained(folder / "base")
        tokenizer().save_pretrained(folder / "base")
    dist.barrier()
    return folder / "base"


def trainer_flags(output, checkpoint=None, **changes):
    values = SETTINGS | {"output_dir": output, "use_cpu": device().type == "cpu"} | changes
    values |= {"resume_from_checkpoint": checkpoint} if checkpoint else {}
    return [f"--{name}={value}" for name, value in values.items()]


def weights_in(folder):
    files = [*folder.glob("*.safetensors"), *folder.glob("[0-9]*/*.safetensors")]
    assert files
    return {f"{file.relative_to(folder)} {key}": value for file in files for key, value in load_file(file).items()}


def matches_ddp_through_a_resume(folder, command, taken):
    """`command(output, checkpoint)` gives the script and its arguments."""
    launch(None, *command(folder / "ddp", None))
    said = launch("--zero-stage 3", *command(folder / "zero", None))
    assert said == [f"deepcompile: took over {taken} runs at ZeRO stage 3, world size 2."] * (dist.get_rank() == 0)
    assert_same(weights_in(folder / "zero"), weights_in(folder / "ddp"))
    launch("--zero-stage 3", *command(folder / "resumed", folder / "zero" / "checkpoint-2"))
    assert not (folder / "resumed" / "checkpoint-2").exists()
    assert_same(weights_in(folder / "resumed"), weights_in(folder / "zero"), tolerance=1e-6)


@on_ranks()
def test_a_trainer_script(tmp_path):
    script = SCRIPTS / "with_trainer.py", pretrained(tmp_path)
    matches_ddp_through_a_resume(
        tmp_path, lambda *paths: [*script, *trainer_flags(*paths)], "Trainer; LlamaForCausalLM"
    )


@on_ranks()
def test_an_accelerate_script(tmp_path):
    script = SCRIPTS / "with_accelerate.py", pretrained(tmp_path)
    matches_ddp_through_a_resume(
        tmp_path, lambda *paths: [*script, *filter(None, paths)], "Accelerator; LlamaForCausalLM"
    )


@on_ranks()
def test_trls_command(tmp_path):
    pytest.importorskip("trl")
    own = tmp_path / f"rank{dist.get_rank()}"
    data("text")["train_dataset"].to_json(own / "data" / "train.jsonl")
    config = {"model_name_or_path": str(pretrained(tmp_path, decoder)), "dataset_name": str(own / "data")}
    (own / "sft.yaml").write_text(json.dumps(config))

    def command(*paths):
        return ["-m", "trl.scripts.sft", "--config", own / "sft.yaml", *trainer_flags(*paths)]

    with mock.patch("datasets.config.HF_DATASETS_CACHE", own / "cache"):
        matches_ddp_through_a_resume(tmp_path, command, "SFTTrainer; LlamaForCausalLM")


@on_ranks()
def test_sentence_transformers(tmp_path):
    pytest.importorskip("sentence_transformers")
    script = SCRIPTS / "with_sentence_transformers.py", pretrained(tmp_path, encoder)

    def command(*paths):
        return [*script, *trainer_flags(*paths, eval_strategy="steps", eval_steps=4, ddp_find_unused_parameters=True)]

    matches_ddp_through_a_resume(tmp_path, command, "SentenceTransformerTrainer; SentenceTransformer")


@on_ranks()
@torch.compiler.set_stance("force_eager")
def test_a_deepspeed_config_takes_effect(tmp_path):
    base, config = pretrained(tmp_path), tmp_path / f"config{dist.get_rank()}.json"
    script = SCRIPTS / "with_trainer.py", base
    sgd = {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}, "gradient_accumulation_steps": "auto"}
    config.write_text(json.dumps(sgd | {"zero_optimization": {"stage": 1}}))
    launch(None, *script, *trainer_flags(tmp_path / "ddp", optim="sgd"))
    said = launch("", *script, *trainer_flags(tmp_path / "zero", deepspeed=config))
    assert dist.get_rank() or "stage 1" in said[0]
    assert_same(weights_in(tmp_path / "zero"), weights_in(tmp_path / "ddp"))
    launcher = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config)}
    launch("", *script, *trainer_flags(tmp_path / "from the launcher"), **launcher)
    assert_same(weights_in(tmp_path / "from the launcher"), weights_in(tmp_path / "ddp"))

    # As `accelerate launch` passes its own settings on. They clip harder than the script, and so replace its clipping.
    launcher = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3", "GRADIENT_CLIPPING": "0.1"}
    launcher = {f"ACCELERATE_{name}": value for name, value in launcher.items()}
    said = launch("", SCRIPTS / "with_accelerate.py", base, tmp_path / "launched", **launcher)
    assert dist.get_rank() or "stage 3" in said[0]
    (edited := tmp_path / f"edited{dist.get_rank()}.py").write_text(
        (SCRIPTS / "with_accelerate.py").read_text().replace("0.5", "0.1")
    )
    launch(None, edited, base, tmp_path / "clipped")
    assert_same(weights_in(tmp_path / "launched"), weights_in(tmp_path / "clipped"))


def test_libraries_are_patched_as_a_real_process_imports_them(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch\n"
        "assert 'accelerate' not in sys.modules and sys.argv[1:] == ['-m', '--zero-stage', '1']\n"
        "from accelerate import Accelerator\n"
        "print(Accelerator().prepare(torch.nn.Linear(2, 2)).weight.dtype)\n"
    )
    flags = "run --zero-stage 3 --param-dtype bf16 train.py -m --zero-stage 1"
    output = commands.run(sys.executable, "-m", "deepcompile", *flags.split(), cwd=tmp_path)
    assert "took over Accelerator; Linear runs at ZeRO stage 3" in output and "torch.bfloat16" in output


def test_flags_become_the_options_of_prepare():
    flags = "--zero-stage auto --memory-budget 60GiB --offload-optimizer true --no-cast-inputs --keep-fp32 a,b"
    with mock.patch.object(run, "Takeover", side_effect=KeyboardInterrupt) as takeover:
        main(["run", *flags.split(), "--bucket-mb", "0.5", "train.py"])
    expected = {"zero_stage": "auto", "memory_budget": "60GiB", "offload_optimizer": True, "cast_inputs": False}
    takeover.assert_called_once_with(expected | {"keep_fp32": ["a", "b"], "bucket_mb": 0.5})


@pytest.mark.parametrize(
    ("script", "when"),
    [("", "has ended"), ("import torch; torch.optim.SGD([torch.ones(1)]).step(); 1 / 0", "has begun to train")],
)
def test_it_fails_if_it_took_over_nothing(tmp_path, capsys, script, when):
    (tmp_path / "train.py").write_text(script)
    with mock.patch.multiple(sys, argv=[], path=list(sys.path)), mock.patch.dict(os.environ):
        assert main(["run", str(tmp_path / "train.py")]) == 2
    assert f"took over nothing: the script {when}" in capsys.readouterr().err
