"""Keeping transformers from downloading kernels from the hub, and running them, unasked."""

import os
from typing import Any

from blockdraft.errors import BlockdraftError

# Formats that need such kernels, and whether it can expand them to 16 bits instead.
_CAN_EXPAND = dict.fromkeys(("mxfp4", "fp8", "mxfp8", "metal"), True)
_CAN_EXPAND |= dict.fromkeys(("nvfp4", "fbgemm_fp8", "eetq"), False)


def allows_hub_kernels() -> bool:
    """The variable is transformers' own, which takes its absence for a yes."""
    return os.environ.get("USE_HUB_KERNELS", "").lower() in ("1", "on", "true", "yes")


def keep_local(name: str, config: Any) -> bool:
    """Change `config` so that it needs no such kernel. Says whether that expands the weights."""
    config._attn_implementation = config._experts_implementation = None  # Each can name one.
    whole, text = vars(config), vars(config.get_text_config(decoder=True))
    settings = whole.get("quantization_config") or text.get("quantization_config") or {}
    if (method := settings.get("quant_method")) not in _CAN_EXPAND:
        return False
    if not _CAN_EXPAND[method]:
        raise BlockdraftError(
            f"{name} is stored as {method}, for which transformers runs code from the hub; "
            "set USE_HUB_KERNELS=YES to allow that"
        )
    settings["dequantize"] = True
    return True
