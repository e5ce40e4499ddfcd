"""transformers can download kernels from the hub and run them. No model folder makes it do so."""

import pytest
import tiny
import torch
import transformers
from backends.test_torch_backend import FAMILIES
from formats.test_experts import save_mxfp4

from blockdraft import BlockdraftError
from blockdraft.backends.pytorch.loading import load_model


def load(folder):
    return load_model("tiny", folder, torch.device("cpu"))


@pytest.mark.parametrize("allowed", [False, True])
def test_layers_are_swapped_for_them_only_on_request(allowed, folder, monkeypatch):
    swapped = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda x, **_: swapped.append(x))
    if allowed:
        monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    load(folder)
    assert len(swapped) == allowed


@pytest.mark.parametrize(
    "names",
    [
        {"attn_implementation": "kernels-community/flash-attn3"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_those_that_a_config_names_are_ignored(names, tmp_path):
    tiny.save(tiny.model("qwen3_moe", **FAMILIES["qwen3_moe"]), tmp_path)
    usual = load(tmp_path).config
    tiny.edit_json(tmp_path / "config.json", **names)
    config = load(tmp_path).config
    assert config._attn_implementation == "sdpa"
    assert config._experts_implementation == usual._experts_implementation


def test_mxfp4_is_expanded_even_where_they_could_run(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", bool)
    expected, name = save_mxfp4(tmp_path), "model.layers.2.mlp.experts.down_proj"
    assert (load(tmp_path).get_parameter(name).mT.detach().float().numpy() == expected[name]).all()


def test_a_format_that_cannot_do_without_them_is_refused(tmp_path):
    tiny.save(tiny.model(), tmp_path)
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "eetq"})
    with pytest.raises(BlockdraftError, match=r"stored as eetq.*USE_HUB_KERNELS=YES"):
        load(tmp_path)
