"""Each framework enters no_sync() for all micro-batches but the last, which is how a plan knows their number."""

import pytest
import torch
from support import build, on_ranks
from support.pretrained import decoder
from test_accelerate import Loop
from test_lightning import batches, start
from trainers import trainer_of

from deepcompile.integrations._frameworks.sharding import state_of


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks()
@torch.compiler.set_stance("force_eager")
def test_all_but_the_last_micro_batch_are_inside_no_sync(tmp_path, stage):
    from transformers import Trainer

    def watch(model):
        syncs = []
        model.register_forward_pre_hook(lambda *_: syncs.append(state_of(model).runtime.sync))
        return syncs

    zero = {"zero_stage": stage}
    trainer = trainer_of(Trainer, build(decoder), tmp_path, zero, max_steps=2, save_strategy="no")
    seen = [watch(trainer.model)]
    trainer.train()
    loop = Loop(zero)
    seen.append(watch(loop.last))
    loop.train(range(4))
    lightning, module = start(tmp_path, zero, 1, limit_train_batches=4, callbacks=[], enable_checkpointing=False)
    seen.append(watch(module.stack))
    lightning.fit(module, batches())
    assert seen == [[False, True, False, True]] * 3
