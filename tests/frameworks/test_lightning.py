"""Lightning's Trainer, with ZeRO and with DDP."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from support import assert_same, device, on_ranks
from support.models import WIDTH, Stack, randn

import deepcompile


def module_class(factored=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.stack = Stack()

        def training_step(self, batch):
            return self.stack(batch)

        def validation_step(self, batch):
            self.log("loss", self.stack(batch), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=0.01)
            if factored:
                optimizer = torch.optim.Adafactor(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    return Module


def batches():
    return torch.utils.data.DataLoader(randn(0, 0, 20, WIDTH), batch_size=2)


def start(folder, zero, epochs=2, factored=False, model=None, **options):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from deepcompile.integrations.lightning import Strategy

    os.environ["MASTER_ADDR"] = "127.0.0.1"
    model = model or module_class(factored)()
    if zero is not None:
        deepcompile.compile_blocks(model, options={"compiler": "eager"})
    options.setdefault("plugins", [TorchElasticEnvironment()])
    options.setdefault("callbacks", [ModelCheckpoint(folder, "{epoch}", save_last="link")])
    trainer = lightning.Trainer(
        accelerator=device().type,
        devices=1,
        num_nodes=dist.get_world_size(),
        strategy=DDPStrategy() if zero is None else Strategy(**zero),
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    return trainer, model


def fit(folder, zero, epochs=2, checkpoint=None, **options):
    trainer, model = start(folder, zero, epochs, **options)
    trainer.fit(model, batches(), batches(), ckpt_path=checkpoint)
    return deepcompile.full_state_dict(model) | {"loss": trainer.callback_metrics["loss"]}


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks()
def test_training_saving_and_resuming(tmp_path, stage):
    zero = {"zero_stage": stage}
    assert_same(ours := fit(tmp_path / "zero", zero), fit(tmp_path / "ddp", None))
    dist.barrier()
    file, shards, link = sorted(os.listdir(tmp_path / "zero"))
    assert (file, shards[:20], link) == ("epoch=1.ckpt", "epoch=1.ckpt.shards-", "last.ckpt")
    del ours["loss"]
    assert_same(module_class().load_from_checkpoint(tmp_path / "zero" / file).state_dict(), ours, tolerance=0)
    expected = fit(tmp_path / "longer", None, 3)
    for name in ("zero", "ddp"):
        assert_same(fit(tmp_path / f"after {name}", zero, 3, tmp_path / name / link), expected, name)


@on_ranks()
def test_an_optimizer_that_needs_whole_tensors(tmp_path):
    zero = {"zero_stage": 3}
    fit(tmp_path / "zero", zero, factored=True)
    dist.barrier()
    resumed = fit(tmp_path / "resumed", zero, 3, tmp_path / "zero" / "last.ckpt", factored=True)
    assert_same(resumed, fit(tmp_path / "ddp", None, 3, factored=True))


@on_ranks()
def test_validating_before_and_after_in_bf16(tmp_path):
    losses = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3, "param_dtype": torch.bfloat16})):
        trainer, model = start(tmp_path / name, zero, precision="bf16-mixed")
        (before,) = trainer.validate(model, batches())
        trainer.fit(model, batches(), batches())
        (after,) = trainer.validate(model, batches(), ckpt_path="best")
        losses.append(torch.tensor([before["loss"], after["loss"]]))
    assert next(model.parameters()).dtype == torch.bfloat16
    assert_same(*losses, tolerance=4 * torch.finfo(torch.bfloat16).eps)


@on_ranks()
def test_a_file_without_its_folder(tmp_path):
    fit(tmp_path / "first", {}, 1)
    dist.barrier()
    copy = shutil.copy(tmp_path / "first" / "last.ckpt", tmp_path / f"{dist.get_rank()}.ckpt")
    with pytest.raises(FileNotFoundError, match="Copy that folder"):
        fit(tmp_path / "second", {}, 2, copy)


@on_ranks()
def test_averaging_weights_under_mixed_precision(tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging

    def averaged(name, zero):
        trainer, model = start(tmp_path / name, zero, 1, precision="bf16-mixed")
        trainer.callbacks.insert(0, EMAWeightAveraging(decay=0.9))
        trainer.fit(model, batches(), batches())
        return deepcompile.full_state_dict(model)

    with pytest.raises(ValueError, match=r"EMAWeightAveraging.*Leave out param_dtype"):
        averaged("refused", {"param_dtype": torch.bfloat16})
    expected = averaged("ddp", None)
    assert_same(averaged("zero", {}), expected, tolerance=torch.finfo(torch.bfloat16).eps)


@on_ranks()
def test_sharding_by_node_needs_no_launcher_variable(tmp_path):
    os.environ.pop("LOCAL_WORLD_SIZE", None)
    with torch.compiler.set_stance("force_eager"):
        assert_same(fit(tmp_path / "zero", {"shard_size": "node"}, 1), fit(tmp_path / "ddp", None, 1))
