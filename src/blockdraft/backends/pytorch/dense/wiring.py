"""Users may change a model that they have loaded. Graphs and fused kernels would not see that."""

from typing import Any

from torch import nn


def wiring(model: nn.Module) -> list[int]:
    """What a graph takes for granted: the modules, their hooks, and where their weights lie."""
    modules = list(model.modules())
    hooks = (key for module in modules for key in _hooks(module))
    return [*map(id, modules), *hooks, *(x.data_ptr() for x in model.parameters())]


def is_stock(model: Any) -> bool:
    """Whether the layers compute just what transformers wrote, which the fused kernels assume."""
    modules = model.model.named_modules()
    parts = [module for name, module in modules if name.endswith(("_proj", "norm", "mlp"))]
    return all(
        (type(x) is nn.Linear or type(x).__module__ == type(model).__module__) and not _hooks(x)
        for x in parts
    ) and all(
        type(x) is nn.Parameter and x.dtype == model.dtype and x.is_contiguous()
        for x in model.parameters()
    )


def _hooks(module: nn.Module) -> list[int]:
    return [*module._forward_pre_hooks, *module._forward_hooks]
