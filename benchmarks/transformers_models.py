"""Unmodified transformers decoders with random weights and SDPA. They need transformers and peft."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from llama import Shape
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SHAPES = {
    "1b": Shape(2048, 16, 32, 8192, 128256, context=4096, key_value_heads=8),
    "8b": Shape(4096, 32, 32, 14336, 128256, context=8192, key_value_heads=8),
    "lora": Shape(896, 24, 14, 4864, 151936, context=512, key_value_heads=2),
    "llama70b": Shape(8192, 80, 64, 28672, 128256, context=8192, key_value_heads=8),
    "moe": Shape(2048, 48, 32, 768, 151936, context=4096, key_value_heads=4),
}
SHAPES |= {"liger-8b": SHAPES["8b"], "long-liger-8b": replace(SHAPES["8b"], context=131072)}
SHAPES |= {"70b-lora": SHAPES["llama70b"]}
SHAPES |= {f"tiny-{name}": Shape(64, 3, 4, 128, 256, context=32, key_value_heads=2) for name in SHAPES}
# Its blocks compile to the same graphs as the model's, and it leaves room on the GPU for others.
SHAPES |= {f"stub-{name}": replace(shape, layers=2, vocabulary=2048) for name, shape in SHAPES.items()}
Item = TypeVar("Item")


def spread(items: Sequence[Item], share: float) -> list[Item]:
    """This share of the items, evenly spaced, and beginning with the last."""
    return [item for n, item in enumerate(reversed(items)) if math.ceil((n + 1) * share) > math.ceil(n * share)]


@cache
def balanced(router: type) -> type:
    """A router that scores as this one does, but deals the tokens out evenly, whatever its weights are."""

    class BalancedRouter(router):
        def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            logits, scores, chosen = super().forward(hidden_states)
            in_turn = torch.arange(chosen.numel(), device=chosen.device) % self.num_experts
            return logits, scores, in_turn.view_as(chosen)

    return BalancedRouter


class Decoder(nn.Module):
    """An untied Llama, unless its name ends in one of these. With "liger" in its name, it has Liger's fused loss.

    lora  a tied Qwen2 in bf16, with fp32 adapters of rank 16 on all linear layers
    moe   a Qwen3 with 128 experts, 8 for each token. An emulated gather scrambles a router, so its routing is fixed
    """

    def __init__(self, name: str) -> None:
        import peft
        import transformers

        super().__init__()
        shape, has_adapters, has_experts = SHAPES[name], name.endswith("lora"), name.endswith("moe")
        make_config = transformers.Qwen2Config if has_adapters else transformers.LlamaConfig
        kernels = {"attn_implementation": "sdpa"}
        if has_experts:
            experts = {"num_experts": 16 if "tiny" in name else 128, "moe_intermediate_size": shape.feed_forward}
            head = 2 * shape.width // shape.heads
            make_config = partial(transformers.Qwen3MoeConfig, head_dim=head, norm_topk_prob=True, **experts)
            kernels["experts_implementation"] = "grouped_mm"
        config = make_config(
            hidden_size=shape.width,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_value_heads,
            intermediate_size=shape.feed_forward,
            vocab_size=shape.vocabulary,
            max_position_embeddings=shape.context,
            tie_word_embeddings=has_adapters,
            use_cache=False,
        )
        dtype = torch.bfloat16 if has_adapters and torch.get_default_device().type != "cpu" else torch.float32
        self.inner: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **kernels)
        if has_adapters:
            adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            self.inner = peft.get_peft_model(self.inner, adapters)
        for block in self.inner.model.layers if has_experts else ():
            block.mlp.gate.__class__ = balanced(type(block.mlp.gate))
        self.has_fused_loss = "liger" in name
        if self.has_fused_loss:
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            head, loss = self.inner.lm_head, LigerFusedLinearCrossEntropyLoss()
            # Inside the head's forward, where FSDP2 has its weight.
            head.forward = torch.compiler.disable(lambda hidden, targets: loss(head.weight, hidden, targets))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        if self.has_fused_loss:
            hidden = self.inner.model(input_ids=tokens).last_hidden_state
            return self.inner.lm_head(hidden.flatten(0, 1), targets.flatten())
        return self.inner(input_ids=tokens, labels=tokens).loss  # which shifts the labels itself

    @property
    def _base(self) -> Any:
        return self.inner.get_base_model() if hasattr(self.inner, "peft_config") else self.inner

    @torch.no_grad()
    def initialize(self, module: nn.Module) -> None:
        """One module of a model that was built on meta, for a peer too.

        An emulated gather scrambles a bucket, so norms and matrices get one distribution. Their products are as usual.
        """
        for parameter in module.parameters(recurse=False):
            own = parameter.to_local() if hasattr(parameter, "device_mesh") else parameter
            own.normal_(std=math.sqrt(0.02))
        if list(module.buffers(recurse=False)):
            self.inner._init_weights(module)

    def split_experts(self, mesh: Any) -> list[nn.Module]:
        """Deals the experts out over the mesh's "ep", by the model's own plan. It needs transformers 5.27."""
        from transformers.distributed.expert_parallel import apply_expert_parallelism

        plan = self.inner._expand_parallel_plan(self.inner.ep_plan)
        apply_expert_parallelism(self.inner, mesh["ep"], mesh["tp"], plan)
        return [block.mlp.experts for block in self.inner.model.layers]

    def checkpoint_blocks(self, share: float) -> None:
        """Before compiling, so that backward repeats no more than it needs."""
        for block in spread(self._base.model.layers, share):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def compile_by_blocks(self, compile: Callable[[Any], Any]) -> None:
        """For a peer: the parts that deepcompile.compile_blocks() compiles."""
        base = self._base
        for module in [*base.model.layers, base.model.norm, *[base.lm_head] * (not self.has_fused_loss)]:
            module.forward = compile(module.forward)
        base.loss_function = compile(base.loss_function)

    def keep_causal_attention(self) -> None:
        """For a peer in a CUDA graph or compiled whole, where transformers would pass a dense mask."""
        for block in self._base.model.layers:
            block.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
            )

    def parts(self) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
        """For FSDP2: the modules before the blocks, the blocks, and those after them, with a tied embedding."""
        base = self._base
        embedding, blocks, tail = base.model.embed_tokens, list(base.model.layers), [base.model.norm, base.lm_head]
        return ([], blocks, [embedding, *tail]) if base.config.tie_word_embeddings else ([embedding], blocks, tail)
