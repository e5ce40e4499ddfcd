"""GLM-4's dense models, which rotate half of each head, and turn neighbouring elements together.

Those of April 2025 and later (`glm4`) also have a norm after each branch.
"""

from dataclasses import replace

import numpy as np

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts = Parts.read(config)
    rotary = Rotary.read(config, parts.head_dim, partial=True)
    q_order, k_order = (_order(x, parts.head_dim, rotary) for x in (parts.heads, parts.kv_heads))

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, qkv_bias=config.flag("attention_bias"))
        q, k = replace(attention.q, order=q_order), replace(attention.k, order=k_order)
        plain = parts.layer(i, replace(attention, q=q, k=k), parts.fused_mlp(i))
        if config.values["model_type"] == "glm":
            return plain
        return Layer(
            replace(plain.mixer, post_norm=parts.norm(i, "post_self_attn_layernorm")),
            replace(plain.feed_forward, post_norm=parts.norm(i, "post_mlp_layernorm")),
        )

    return parts.model(config, layer)


def _order(heads: int, head_dim: int, rotary: Rotary) -> tuple[int, ...]:
    """Moves each pair to where `Rotary` turns it. Scores stay the same, since keys move too."""
    turning = 2 * len(rotary.frequencies)
    one_head = np.r_[0:turning:2, 1:turning:2, turning:head_dim]
    return tuple((head_dim * np.arange(heads)[:, None] + one_head).ravel().tolist())


_DEFAULTS = sizes(vocabulary=151552, width=4096, mlp=13696, layers=40, heads=32, context=131072)
_DEFAULTS |= {"num_key_value_heads": 2, "head_dim": 128, "partial_rotary_factor": 0.5}
_DEFAULTS |= {"rms_norm_eps": 1.5625e-7, "attention_bias": True}
GLM = Family("glm", describe, _DEFAULTS, Gguf("chatglm"))
GLM4 = Family("glm4", describe, _DEFAULTS, Gguf("glm4"))
