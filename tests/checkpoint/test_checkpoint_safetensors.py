"""`load` fills a prepared model from safetensors, shard by shard."""

import pytest
import torch
import torch.distributed as dist
from checkpoint_models import Mixed, make
from safetensors.torch import load_file, save_file
from support import assert_same, device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import deepcompile


def write(path, weights):
    save_file({key: value.contiguous().clone() for key, value in weights.items()}, path)


def loads_weights(paths, expected, stage):
    for path in paths:
        model, optimizer = make(stage, seed=1, param_dtype=torch.bfloat16)
        assert deepcompile.load(path, model, optimizer) is None
        rounded = {key: value.bfloat16() for key, value in expected.items()}
        assert_same(deepcompile.full_state_dict(model), expected, tolerance=0)
        for name, param in model.named_parameters():  # what a forward sees
            assert_same(param.detach().clone(), rounded[name], name, tolerance=0)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_file_or_a_folder_without_an_index(ranks, tmp_path, stage):
    weights = dict(Mixed().state_dict())
    write(tmp_path / "all.safetensors", weights)
    (tmp_path / "parts").mkdir()
    keys = [key for key in weights if key != "first.weight"]  # tied to second.weight
    for part in range(2):
        write(tmp_path / "parts" / f"{part}.safetensors", {key: weights[key] for key in keys[part::2]})
    ranks.run(loads_weights, [tmp_path / "all.safetensors", tmp_path / "parts"], weights, stage)


def is_refused(path, message):
    model, _ = make(3)
    before = deepcompile.full_state_dict(model)
    with pytest.raises(RuntimeError, match=message):
        deepcompile.load(path, model, None)
    assert_same(deepcompile.full_state_dict(model), before, tolerance=0)


def test_bad_safetensors_are_named(ranks, tmp_path):
    for name in ("a", "b"):
        write(tmp_path / f"{name}.safetensors", Mixed().state_dict())
    ranks.run(is_refused, tmp_path, "is in both .*a.safetensors and .*b.safetensors")
    (tmp_path / "b.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-4])
    ranks.run(is_refused, tmp_path, "b.safetensors is cut short")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"gain": "c.safetensors"}}')
    ranks.run(is_refused, tmp_path, "c.safetensors")


def follows_the_remedy(path):
    is_refused(path, r"torch\.load\(\), and call load_state_dict\(\) .* before prepare")
    model = Mixed().to(device())
    model.load_state_dict(torch.load(path))
    deepcompile.prepare(model, None, zero_stage=3)
    assert_same(deepcompile.full_state_dict(model), torch.load(path), tolerance=0)


def test_a_file_of_torch_save_gets_a_remedy(ranks, tmp_path):
    torch.save(Mixed().state_dict(), tmp_path / "ddp.pt")
    ranks.run(follows_the_remedy, tmp_path / "ddp.pt")


def llama(tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, tie_word_embeddings=tied, **sizes))


class PeakBytes(TorchDispatchMode):
    """The most memory that tensors made inside hold at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not any(value.alias_info for value in op._schema.returns):
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor and not tensor.is_meta:
                    storage = tensor.untyped_storage()
                    self.storages[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(size for ref, size in self.storages.items() if not ref.expired()))
        return result


def fills_a_meta_llama(folder, tied):
    plain = llama(tied)
    if dist.get_rank() == 0:
        plain.save_pretrained(folder, max_shard_size="1GB" if tied else "40KB")
        if tied:  # as older versions of transformers wrote it
            stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8)}
            write(folder / "new", load_file(folder / "model.safetensors") | stale)
            (folder / "new").replace(folder / "model.safetensors")
    with torch.device("meta"):
        model = llama(tied)
    deepcompile.prepare(model, None, zero_stage=3, device=device())
    assert (folder / "model.safetensors.index.json").exists() != tied
    with PeakBytes() as memory:
        deepcompile.load(folder, model, None)
    assert 0 < memory.peak < 0.75 * sum(p.nbytes for p in plain.parameters())
    assert_same(deepcompile.full_state_dict(model), plain.state_dict(), tolerance=0)
    assert_same(model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)
    tokens = torch.randint(40, (2, 9))
    assert_same(model(tokens.to(device())).logits, plain(tokens).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_a_hugging_face_llama_built_on_meta(ranks, tmp_path, tied):
    ranks.run(fills_a_meta_llama, tmp_path, tied)


def test_a_folder_with_only_a_config_is_told_to_lack_its_weights(tmp_path):
    model, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(RuntimeError, match="no weights as safetensors"):
        deepcompile.load(tmp_path, fresh, None)
    write(tmp_path / "model.safetensors", model.state_dict())
    deepcompile.load(tmp_path, fresh, None)
    assert torch.equal(fresh.weight, model.weight)


def test_an_old_export_does_not_pass_for_a_checkpoint_that_lost_its_manifest(tmp_path):
    model = torch.nn.Linear(2, 2)
    deepcompile.save(tmp_path, model, None)
    write(tmp_path / "model.safetensors", model.state_dict())
    (tmp_path / "deepcompile.json").unlink()
    with pytest.raises(RuntimeError, match=r"deepcompile\.json is missing.*name their safetensors file"):
        deepcompile.load(tmp_path, model, None)
    fresh = torch.nn.Linear(2, 2)
    deepcompile.load(tmp_path / "model.safetensors", fresh, None)
    assert torch.equal(fresh.weight, model.weight)
