"""Each way of saving experts gives transformers' logits."""

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from variants import FAMILIES, assert_matches, made_from

from blockdraft import LLM, BlockdraftError


@pytest.mark.parametrize("apart", [True, False])
@pytest.mark.parametrize("family", ["qwen3 moe", "lfm2 moe"])
def test_experts_apart_or_in_stacks(family, apart, tmp_path):
    reference = made_from(FAMILIES[family])
    path = tiny.save(reference, tmp_path, save_original_format=apart) / "model.safetensors"
    assert any(".experts.0." in name for name in tiny.read_tensors(path)) == apart
    assert_matches(tiny.native(tmp_path), reference)


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("size", [24, 48])  # Each makes one of the two stacks square.
def test_stacks_either_way_round(size, transposed, tmp_path):
    reference = made_from(FAMILIES["qwen3 moe"], moe_intermediate_size=size)
    path = tiny.save(reference, tmp_path, save_original_format=False) / "model.safetensors"
    tensors = tiny.read_tensors(path)
    turned = {k: v.mT.contiguous() for k, v in tensors.items() if transposed and v.ndim == 3}
    save_file(tensors | turned, path)
    assert_matches(tiny.native(tmp_path), reference)


def test_a_missing_expert_is_refused(tmp_path):
    path = tiny.save(made_from(FAMILIES["qwen3 moe"]), tmp_path) / "model.safetensors"
    tensors = tiny.read_tensors(path)
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(tensors, path)
    with pytest.raises(BlockdraftError, match=r"layers\.1\.mlp\.experts\.up_proj"):
        LLM(tmp_path)


def save_mxfp4(folder):
    """Returns the weights of the experts, as transformers unpacks them."""
    reference = made_from(FAMILIES["gpt-oss"], hidden_size=64)
    path = tiny.save(reference, folder) / "model.safetensors"
    tensors, expected = tiny.read_tensors(path), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float().transpose(1, 2).numpy()
    save_file(tensors, path)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return expected


def test_mxfp4_blocks_hold_what_transformers_unpacks(tmp_path):
    expected = save_mxfp4(tmp_path)
    target, module = tiny.native(tmp_path), "model.layers.2.mlp.experts"
    both = expected[f"{module}.gate_up_proj"]
    parts = {"gate": both[:, ::2], "up": both[:, 1::2], "down": expected[f"{module}.down_proj"]}
    for part, values in parts.items():
        np.testing.assert_array_equal(
            target.checkpoint.weights.floats(f"{module}.{part}_proj.weight"), values
        )
    tiny.assert_same_bits(target, target, 20, [0, 1, 0], 5)
