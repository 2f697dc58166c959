"""Runs a Trainer on the pool's ranks, with its own DDP or with ZeRO."""

import os

import torch
import torch.distributed as dist
from support import assert_same, device
from support.models import tokens
from support.pretrained import VOCABULARY


def fresh_accelerate():
    """Accelerate keeps its settings in singletons, and reads the launcher's variables."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(dist.get_world_size()))
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]


def arguments(folder, cls=None, *, zero=True, **changes):
    from transformers import TrainingArguments

    fresh_accelerate()
    values = {
        "use_cpu": device().type == "cpu",
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,  # or Adam would magnify rounding noise, and hide a gradient's scale
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "torch_compile_backend": "aot_eager" if zero else None,
    }
    return (cls or TrainingArguments)(folder, **values | changes)


def texts(count=24):
    """Of one padded length, with different numbers of tokens that count."""
    rows = []
    for number in range(count):
        mask = torch.arange(8) < 3 + number % 6
        text = (3 + tokens(number, 0, VOCABULARY - 3, 8)) * mask
        rows.append({"input_ids": text, "attention_mask": mask.long(), "labels": text.masked_fill(~mask, -100)})
    return rows


def trainer_of(cls, model, folder, zero, arguments_class=None, keywords=None, **changes):
    """`zero` holds with_zero()'s keywords, or is None for DDP."""
    from deepcompile.integrations.transformers import with_zero

    args = arguments(folder, arguments_class, zero=zero is not None, **changes)
    keywords = {"train_dataset": texts(), "eval_dataset": texts(7)} | (keywords or {})
    return (cls if zero is None else with_zero(cls, **zero))(model=model, args=args, **keywords)


def logged(trainer, *keys):
    history = trainer.state.log_history
    return {key: torch.tensor([float(entry[key]) for entry in history if key in entry]) for key in keys}


def saved(trainer):
    """The tensors that save_model() writes."""
    from safetensors.torch import load_file

    trainer.save_model()
    dist.barrier()
    (file,) = [name for name in os.listdir(trainer.args.output_dir) if name.endswith(".safetensors")]
    return load_file(os.path.join(trainer.args.output_dir, file))


def assert_same_run(ours, theirs, tolerance=1e-5):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    assert len(logged(theirs, "loss")["loss"]) == theirs.state.global_step > 0
    for key, expected in logged(theirs, *keys).items():
        assert_same(logged(ours, key)[key], expected, key, tolerance)
    assert_same(saved(ours), saved(theirs), "weight", tolerance)


def matches_ddp_through_a_resume(make, folder, zero, tolerance=1e-5):
    """`make(folder, zero)` builds a trainer. Returns the resumed one."""
    theirs = make(folder / "ddp", None)
    theirs.train()
    ours = make(folder / "zero", zero)
    ours.train()
    assert_same_run(ours, theirs, tolerance)
    resumed = make(folder / "resumed", zero)
    resumed.train(str(folder / "zero" / "checkpoint-2"))
    assert_same_run(resumed, ours, 1e-6)
    return resumed
