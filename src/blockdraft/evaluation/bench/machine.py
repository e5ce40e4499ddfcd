"""The hardware and versions that a measurement belongs to."""

import platform
from importlib.metadata import version
from typing import Any

from blockdraft.backends.native.target import NativeTarget
from blockdraft.system import processor_name


def describe(target: Any) -> dict[str, object]:
    facts: dict[str, object] = {"processor": processor_name(), "backend": target.backend}
    packages = ["blockdraft", "numpy"]
    if isinstance(target, NativeTarget):
        facts |= {"kernels": target.runtime.kernels.name, "threads": target.runtime.threads}
        facts |= {"weights": target.precision.name}
    else:
        import torch

        device = target.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        facts |= {"device": name, "dtype": str(target.dtype), "threads": torch.get_num_threads()}
        packages += ["torch", "transformers"]
    return facts | {"python": platform.python_version()} | {p: version(p) for p in packages}
