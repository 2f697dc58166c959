"""State-dict hooks: every parameter is kept at master precision, or the hook is named."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from checkpoint_models import Mixed, make, train
from support import assert_same, on_ranks

import deepcompile


def split(module, entries, prefix, metadata):
    fused = entries.pop(prefix + "weight")
    entries[prefix + "top"], entries[prefix + "bottom"] = fused[:2].clone(), fused[2:].clone()


def split_into_views(module, entries, prefix, metadata):
    entries[prefix + "top"], entries[prefix + "bottom"] = entries.pop(prefix + "weight").split([2, 3])


def split_detached(module, entries, prefix, metadata):
    entries[prefix + "weight"] = entries[prefix + "weight"].detach()
    split(module, entries, prefix, metadata)


def fuse(module, entries, prefix, *_):
    entries[prefix + "weight"] = torch.cat([entries.pop(prefix + "top"), entries.pop(prefix + "bottom")])


def drop(module, entries, prefix, metadata):
    del entries[prefix + "weight"]


def rename(module, entries, prefix, metadata):
    entries[prefix + "kernel"] = entries.pop(prefix + "weight")


def rename_back(module, entries, prefix, *_):
    entries[prefix + "weight"] = entries.pop(prefix + "kernel")


def hooked(hook, load_hook=None, layer="conv"):
    model = Mixed()
    getattr(model, layer).register_state_dict_post_hook(hook)
    if load_hook:
        getattr(model, layer).register_load_state_dict_pre_hook(load_hook)
    return model


@pytest.mark.parametrize(("stage", "dtype"), [(2, torch.bfloat16), (3, None), (3, torch.bfloat16)])
@on_ranks()
def test_full_state_dict_runs_hooks_on_the_masters(stage, dtype):
    for hook in (split, split_into_views):
        build = partial(hooked, hook)
        (model, _), (plain, _) = make(stage, model=build, param_dtype=dtype), make(None, model=build)
        expected = {key: value for key, value in plain.state_dict().items() if not key.startswith(("frozen", "shift"))}
        assert_same(deepcompile.full_state_dict(model, trainable_only=True), expected, tolerance=0)
        whole = deepcompile.full_state_dict(model, rank0_only=True)
        assert list(whole) == ([] if dist.get_rank() else list(plain.state_dict()))
        assert dist.get_rank() or torch.equal(whole["conv.top"], expected["conv.top"].cpu())


class Overrides(Mixed):
    def state_dict(self, *args, **kwargs):
        return super().state_dict()


@on_ranks()
def test_a_hook_that_would_lose_something_is_named(tmp_path):
    def refused(name, build, stage=2, with_optimizer=False, **options):
        model, optimizer = make(stage, model=build, **options)
        with pytest.raises(RuntimeError, match=f"the hook {name} replaces or drops .*Train without that hook"):
            deepcompile.save(tmp_path, model, optimizer if with_optimizer else None)
        return model

    refused("split", partial(hooked, split), with_optimizer=True)
    refused("split", partial(hooked, split), param_dtype=torch.bfloat16)
    refused("split_into_views", partial(hooked, split_into_views), stage=3)
    refused("Overrides.state_dict", Overrides, with_optimizer=True)
    model = refused("drop", partial(hooked, drop))
    with pytest.warns(UserWarning, match="the hook drop .*conv.weight"):
        deepcompile.full_state_dict(model)
    with pytest.raises(RuntimeError, match=r"the hook split_detached .*conv\.weight"):
        deepcompile.full_state_dict(make(2, model=partial(hooked, split_detached))[0], trainable_only=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_hooks_that_lose_nothing_round_trip(tmp_path, stage):
    for hooks, dtype in (((split, fuse), None), ((rename, rename_back), torch.bfloat16)):
        first, second = (make(stage, seed, partial(hooked, *hooks), param_dtype=dtype) for seed in (0, 1))
        train(*first, range(1))
        deepcompile.save(tmp_path, first[0], first[1] if dtype else None)
        deepcompile.load(tmp_path, second[0], second[1] if dtype else None)
        assert_same(deepcompile.full_state_dict(second[0]), deepcompile.full_state_dict(first[0]), tolerance=0)


@on_ranks()
def test_a_hook_may_drop_a_frozen_parameter(tmp_path):
    model, optimizer = make(2, model=partial(hooked, drop, layer="frozen"))
    with pytest.warns(UserWarning, match="the hook drop .*frozen.weight"):
        deepcompile.save(tmp_path, model, optimizer, extra=1)
    assert deepcompile.load(tmp_path, model, optimizer) == 1
