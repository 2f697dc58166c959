"""At stage 3, other people's savers and vLLM get whole weights, and no device holds the whole model."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import TINY_BUCKET_MB, assert_same, build, device, on_ranks
from support.models import randn
from support.pretrained import decoder, tied, with_lora
from test_accelerate import accelerator_of
from test_trl import data
from trainers import assert_same_run, trainer_of

import deepcompile
from deepcompile.integrations._frameworks.sharding import state_of

STAGE_3 = {"zero_stage": 3, "bucket_mb": TINY_BUCKET_MB}
uncompiled = torch.compiler.set_stance("force_eager")


def gathered_share(model):
    """The most of the model that has been gathered at once since the last call."""
    state = state_of(model)
    peak, state.runtime.peak_gathered_bytes = state.runtime.peak_gathered_bytes, 0
    return peak / sum(bucket.nbytes for bucket in state.layout.buckets)


@pytest.mark.parametrize("model", [tied, with_lora])
@on_ranks()
@uncompiled
def test_a_callback_saves_on_rank_0_at_the_end(tmp_path, model):
    from transformers import Trainer, TrainerCallback

    class Upload(TrainerCallback):
        """Saves as the callbacks of W&B and DVCLive do."""

        def on_train_end(self, args, state, control, model, **kwargs):
            if state.is_world_process_zero:
                gathered_share(model)
                Trainer(model, args, eval_dataset=["fake"]).save_model(tmp_path / "uploaded")
                assert 0 < gathered_share(model) < 0.5

    trainer = trainer_of(Trainer, build(model), tmp_path, STAGE_3, max_steps=2, save_strategy="no")
    trainer.add_callback(Upload)
    trainer.train()
    trainer.save_model()
    (file,) = tmp_path.glob("*.safetensors")
    assert_same(load_file(tmp_path / "uploaded" / file.name), load_file(file), tolerance=0)


def diffusion(folder, zero, checkpoint=None):
    """The shape of diffusers' training scripts. Only gathered() and the Accelerator are not theirs."""
    from diffusers import DiTTransformer2DModel as Model
    from diffusers.training_utils import EMAModel

    accelerator = accelerator_of(zero, mixed_precision="bf16", gradient_accumulation_steps=1)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "sample_size": 4}
    model = build(lambda: Model(**sizes, num_embeds_ada_norm=4)).eval()  # which drops no labels
    ema = EMAModel(model.parameters(), model_cls=Model, model_config=model.config)

    def save(models, weights, output):
        if accelerator.is_main_process:
            ema.save_pretrained(f"{output}/ema")
            accelerator.unwrap_model(models[0]).save_pretrained(f"{output}/model")
            weights.pop()

    def load(models, source):
        ema.load_state_dict(EMAModel.from_pretrained(f"{source}/ema", Model).state_dict())
        ema.to(accelerator.device)
        accelerator.unwrap_model(models.pop()).load_state_dict(Model.from_pretrained(f"{source}/model").state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01, eps=0.01))
    if checkpoint:
        accelerator.load_state(checkpoint)
    for step in range(2 if checkpoint else 0, 4):
        images, noise = randn(step, dist.get_rank(), 2, 2, 4, 4, 4).to(device())
        times = torch.tensor([step, 3], device=device())
        accelerator.backward((model(images + noise, times, times).sample - noise).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        ema.step(model.parameters())
        if step % 2:
            accelerator.save_state(folder / f"checkpoint-{step + 1}")
            with deepcompile.gathered(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                if accelerator.is_main_process:
                    ema.store(model.parameters())
                    ema.copy_to(model.parameters())
                    assert accelerator.unwrap_model(model)(noise, times, times).sample.isfinite().all()
                    ema.restore(model.parameters())
    accelerator.wait_for_everyone()
    files = (folder / "checkpoint-4").glob("*/diffusion_pytorch_model.safetensors")
    return {f"{file.parent.name} {key}": value for file in files for key, value in load_file(file).items()}


@on_ranks()
def test_a_diffusion_loop_with_an_ema_in_bf16(tmp_path):
    pytest.importorskip("diffusers")
    expected, eps = diffusion(tmp_path / "ddp", None), torch.finfo(torch.bfloat16).eps
    assert {key.split()[0] for key in expected} == {"ema", "model"}
    assert_same(diffusion(tmp_path / "zero", STAGE_3), expected, tolerance=eps)
    assert_same(diffusion(tmp_path / "resumed", STAGE_3, tmp_path / "zero/checkpoint-2"), expected, tolerance=eps)
    with torch.compiler.set_stance("force_eager"):
        narrow = STAGE_3 | {"param_dtype": torch.bfloat16}
        assert_same(ours := diffusion(tmp_path / "narrow", narrow), expected, tolerance=4 * eps)
        assert_same(diffusion(tmp_path / "again", narrow, tmp_path / "narrow/checkpoint-2"), ours, tolerance=0)


class StubEngine:
    """Stands for vLLM's engine and for its client, and keeps the weights that TRL sends. No real vLLM runs here."""

    def __init__(self):
        self.received = []
        self.llm_engine = self.model_executor = self.driver_worker = self.model_runner = self.model = self

    def load_weights(self, weights):
        for name, weight in list(weights):  # the real client also collects several before it sends them
            assert type(weight) is torch.Tensor
            self.received.append((name, copy.deepcopy(weight)))

    def update_named_params(self, metadata, weights):
        self.load_weights(weights)

    def reset_prefix_cache(self):
        pass


@pytest.mark.parametrize(("mode", "model"), [("colocate", tied), ("server", with_lora)])
@on_ranks()
@uncompiled
def test_vllm_gets_the_weights_a_bucket_at_a_time(tmp_path, mode, model):
    trl = pytest.importorskip("trl")
    from trl.generation.vllm_generation import VLLMGeneration

    def start(self):
        self.llm = self.vllm_client = StubEngine()

    def generate(self, prompts, **_):
        completions = [[3 + number + dist.get_rank(), 4, 2] for number in range(len(prompts))]
        return prompts, completions, [[[-1.0]] * 3] * len(prompts), None, None

    def reward(completion_ids, **_):
        return [float(each[0]) for each in completion_ids]

    runs, received = [], []
    for name, zero in (("ddp", None), ("zero", STAGE_3)):
        changes = {"use_vllm": True, "vllm_mode": mode, "vllm_importance_sampling_correction": False}
        changes |= {"num_generations": 2, "max_steps": 2, "warmup_steps": 0, "save_strategy": "no"}
        keywords = data("prompt") | {"reward_funcs": reward}
        with mock.patch.multiple(VLLMGeneration, _init_vllm=start, generate=generate):
            runs.append(
                trainer_of(trl.GRPOTrainer, build(model), tmp_path / name, zero, trl.GRPOConfig, keywords, **changes)
            )
            runs[-1].train()
        received.append({f"{n} {key}": each for n, (key, each) in enumerate(runs[-1].vllm_generation.llm.received)})
    assert len(received[0]) == 2 * len(list(decoder(tie_word_embeddings=model is tied).parameters())) * (
        mode == "colocate" or dist.get_rank() == 0
    )
    assert_same(received[1], received[0])
    assert_same_run(runs[1], runs[0])
    gathered_share(runs[1].model)
    runs[1].vllm_generation.sync_weights()
    assert 0 < gathered_share(runs[1].model) < 0.5
