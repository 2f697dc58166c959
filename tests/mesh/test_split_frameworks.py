"""Trainer and Accelerate on models that DTensor splits."""

import pytest
import torch
from frameworks.trainers import fresh_accelerate, logged, saved, texts, trainer_of
from mesh.split_models import Blocks, adam, by_transformers, eager_steps, llama, moe, parallelize, step_like
from support import assert_same, build, device, on_ranks

import deepcompile


def results(trainer):
    """The log, and predictions for samples that don't fill the last batch."""
    trainer.evaluate(texts(8))
    predictions = torch.from_numpy(trainer.predict(texts(7)).predictions)
    return logged(trainer, "loss", "grad_norm", "eval_loss") | {"predictions": predictions}


def batches(size):
    return {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}


def trained_alone(make, folder):
    from transformers import Trainer

    trainer = trainer_of(Trainer, build(make), folder, None, save_strategy="no", **batches(4))
    trainer.train()
    return results(trainer), dict(trainer.model.cpu().state_dict())


def trained_split(make, folder, sizes, stage, resume=None):
    from transformers import Trainer

    model, data, _ = by_transformers(make, folder, **sizes)
    trainer = trainer_of(Trainer, model, folder / f"stage{stage}", {"zero_stage": stage}, **batches(4 // data.size()))
    with torch.compiler.set_stance("force_eager"):
        trainer.train(resume and str(folder / resume))
        log = results(trainer)
    assert saved(trainer)
    return log, dict(type(model).from_pretrained(trainer.args.output_dir).state_dict())


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (llama, {"fsdp_size": 2, "tp_size": 2}, {"tp_size": 4}),
        (moe, {"fsdp_size": 4, "ep_size": 2}, {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}),
    ],
)
def test_with_zero_follows_the_models_plan_and_resumes_on_another(ranks, tmp_path, make, first, second):
    pytest.importorskip("transformers.distributed.expert_parallel")
    assert len(texts()) % 8 == 0  # so that every mesh gets the same batches
    [expected] = ranks.run(trained_alone, make, tmp_path / "alone", world=1)
    for leg in [(first, 3), (second, 2, "stage3/checkpoint-2")]:
        log, weights = ranks.run(trained_split, make, tmp_path, *leg, world=4)[0]
        assert_same(log, expected[0], "log")
        assert_same(weights, expected[1], "weight")


def accelerator_for(**sizes):
    from accelerate import ParallelismConfig

    from deepcompile.integrations.accelerate import Accelerator

    fresh_accelerate()
    torch.distributed.tensor.debug._clear_sharding_prop_cache()
    return Accelerator(cpu=device().type == "cpu", parallelism_config=ParallelismConfig(**sizes))


@on_ranks(4)
def test_accelerate_honours_its_parallelism_config(tmp_path):
    def prepared():
        accelerator = accelerator_for(dp_shard_size=2, tp_size=2)
        model = parallelize(build(Blocks), accelerator.torch_device_mesh["tp"])
        return accelerator, *accelerator.prepare(model, adam(model), torch.utils.data.DataLoader(range(3)))

    records = eager_steps(Blocks, 2)
    for step, record in enumerate(records):
        accelerator, model, optimizer, loader = prepared()
        assert [accelerator.gather_for_metrics(each.tolist()) for each in loader] == [[0, 1], [2]]
        if step:
            accelerator.load_state(tmp_path / "state")
        with torch.compiler.set_stance("force_eager"):
            step_like(record, step, model, optimizer, accelerator.torch_device_mesh["dp_shard"])
        accelerator.save_state(tmp_path / "state")
    assert_same(dict(accelerator.get_state_dict(model)), records[-1][2])

    with pytest.raises(ValueError, match=r"tp_size=2, .* not split that way"):
        accelerator_for(dp_shard_size=2, tp_size=2).prepare(build(Blocks))
    with pytest.raises(ValueError, match="For cp_size or sp_size"):
        accelerator_for(dp_shard_size=2, cp_size=2)
    with pytest.raises(ValueError, match="DeepSpeed's engine can't"):
        deepcompile.initialize(model=model, optimizer=adam(model), config={"train_batch_size": 4})
    fresh_accelerate()
