"""One file for each family. Every `Family` that a file here declares is found by its names."""

import importlib
import pkgutil

from blockdraft.models.family import Family

FAMILIES: dict[str, Family] = {
    value.model_type: value
    for module in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Family)
}
