"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

They split each head's rotation among the axes of an image. In text all axes have one position,
which leaves Qwen2, Qwen3 and Qwen3-MoE with other defaults.
"""

from blockdraft.formats.fields import Fields
from blockdraft.models.families import qwen, qwen3_moe
from blockdraft.models.family import AXES_KEYS, EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.spec import ModelSpec


def describe_qwen3(config: Fields) -> ModelSpec:
    return qwen.describe_qwen3(config.overlaid({"use_sliding_window": False}))


def describe_qwen3_moe(config: Fields) -> ModelSpec:
    fixed = {"use_sliding_window": False, "norm_topk_prob": True}
    return qwen3_moe.describe(config.overlaid(fixed))


_SECOND = sizes(vocabulary=152064, width=8192, mlp=29568, layers=80, heads=64, context=32768)
_SECOND |= {"num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_SECOND |= {"rope_theta": 1e6, "max_window_layers": 80}
_THIRD = sizes(vocabulary=151936, width=4096, mlp=22016, layers=32, heads=32, context=128000)
_THIRD |= {"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5}
_SPARSE = sizes(vocabulary=151936, width=2048, mlp=5632, layers=24, heads=16, context=128000)
_SPARSE |= {"num_key_value_heads": 16, "rope_theta": 5e5, "tie_word_embeddings": True}
_SPARSE |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}

QWEN2_VL = Family("qwen2_vl_text", qwen.describe_qwen2, _SECOND, Gguf("qwen2vl", keys=AXES_KEYS))
QWEN2_5_VL = Family("qwen2_5_vl_text", qwen.describe_qwen2, _SECOND)
QWEN3_VL = Family("qwen3_vl_text", describe_qwen3, _THIRD, Gguf("qwen3vl", keys=AXES_KEYS))
_GGUF = Gguf("qwen3vlmoe", keys=AXES_KEYS | EXPERT_KEYS)
QWEN3_VL_MOE = Family("qwen3_vl_moe_text", describe_qwen3_moe, _SPARSE, _GGUF)
