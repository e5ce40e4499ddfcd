"""Qwen3-Next: Qwen3.5-MoE, but a delta net's projections are fused, one key head after another."""

from dataclasses import replace
from typing import Any

import numpy as np

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.families import qwen3_5
from blockdraft.models.family import Family, sizes
from blockdraft.models.parts import fused
from blockdraft.models.spec import DeltaNet, Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    if config.integers("mlp_only_layers", ()) or config.integer("decoder_sparse_step", 1) > 1:
        raise Unsupported("Qwen3-Next with mlp_only_layers or a decoder_sparse_step")
    if not config.flag("norm_topk_prob", True):
        raise Unsupported("Qwen3-Next without norm_topk_prob")

    def layer(plain: Layer) -> Layer:
        if not isinstance(net := plain.mixer.body, DeltaNet):
            return plain
        return replace(plain, mixer=replace(plain.mixer, body=_fused(config, net)))

    spec = qwen3_5.describe(config)
    return replace(spec, layers=tuple(map(layer, spec.layers)))


def _fused(config: Fields, net: DeltaNet) -> DeltaNet:
    stem, groups = net.z.module.removesuffix("z"), net.key_heads
    strength, time = fused(f"{stem}ba", [net.strength, net.time], groups)
    net = replace(net, strength=strength, time=time)
    if config.flag("separate_z"):  # As llama.cpp's converter leaves it, but for its first files.
        return net
    qkv, z = fused(f"{stem}qkvz", [net.qkv, net.z], groups)
    key_dim = config.integer("linear_key_head_dim")
    q_k_v = np.hsplit(np.arange(qkv.outputs).reshape(groups, -1), [key_dim, 2 * key_dim])
    order = np.concatenate([part.ravel() for part in q_k_v])
    return replace(net, qkv=replace(qkv, order=tuple(order.tolist())), z=z)


def _implied(config: Fields) -> dict[str, Any]:
    return {**qwen3_5.GGUF.implied(config), "tiled_value_heads": False}


_DEFAULTS = {**qwen3_5.QWEN3_5_MOE.defaults, "num_experts": 512, "num_experts_per_tok": 10}
_DEFAULTS |= sizes(vocabulary=151936, width=2048, mlp=5632, layers=48, heads=16, context=32768)
_GGUF = replace(
    qwen3_5.GGUF,
    architecture="qwen3next",
    flags={"separate_z": "blk.0.attn_gate.weight"},
    implied=_implied,
)
QWEN3_NEXT = Family("qwen3_next", describe, _DEFAULTS, _GGUF)
