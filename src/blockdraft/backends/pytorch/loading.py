"""Loading a transformers model onto a device, or adopting one that the user has loaded."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from blockdraft.backends.memory import require_room
from blockdraft.backends.pytorch.dense.graphs import Recorder
from blockdraft.backends.pytorch.dense.target import DenseTarget
from blockdraft.backends.pytorch.general import GeneralTarget
from blockdraft.backends.pytorch.remote import allows_hub_kernels, keep_local
from blockdraft.backends.pytorch.target import TorchTarget
from blockdraft.errors import BlockdraftError, first_line, require_extra
from blockdraft.formats.lora import ADAPTER_CONFIG, refuse_other_adapters
from blockdraft.formats.safetensors import Tensors
from blockdraft.models.sources.folder import base_folder
from blockdraft.system import available_memory

_DECODER_WEIGHT = r"(model\.layers|transformer\.h)\.\d+\..*weight$"


def accelerator() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type not in ("cpu", "cuda", "mps"):
            raise RuntimeError("unsupported")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BlockdraftError(
            f"cannot use the device {name!r} ({first_line(error)}); "
            "choose cpu, or a cuda or mps device that PyTorch can see"
        ) from error
    return device


def load_model(name: str, folder: Path, device: torch.device) -> Any:
    if (folder / ADAPTER_CONFIG).exists():  # Without it, transformers would load the base alone.
        require_extra("torch", "an adapter", "peft")
    tensors = Tensors(base := base_folder(folder))
    with _transformers_errors(name, folder):
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    expands = not allows_hub_kernels() and keep_local(name, config)
    dtype = _dtype_that_fits(name, tensors, device, expands=expands)
    with _transformers_errors(name, folder):
        kind: Any = transformers.AutoModelForCausalLM
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            kind = transformers.AutoModelForImageTextToText  # It is given text alone.
        model, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map={"": device},
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=allows_hub_kernels(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they are named below.
        )
    # Spare tensors outside the decoder, such as a vision tower's, do no harm.
    spare = [key for key in report["unexpected_keys"] if re.match(_DECODER_WEIGHT, key)]
    for fault, keys in [
        ("lacks the tensor", report["missing_keys"]),
        ("has another shape for", [key for key, *_ in report["mismatched_keys"]]),
        ("has no place for the tensor", spare),
    ]:
        if keys:
            refuse_other_adapters(folder)
            raise BlockdraftError(
                f"{name} {fault} {min(keys)}; config.json and the weights must come from one model"
            )
    if device.type == "cpu":  # They may map the files, and would change with them.
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor.data) is torch.Tensor:  # A quantiser's own kind is a copy already.
                tensor.data = tensor.data.clone()
    return model


def _dtype_that_fits(name: str, tensors: Tensors, device: torch.device, *, expands: bool) -> Any:
    blocks = (shape for key, shape in tensors.shapes.items() if key.endswith("_blocks"))
    weights = tensors.elements + sum(map(math.prod, blocks))  # MXFP4 holds two weights a byte.
    needed = max(tensors.nbytes, 2 * weights * expands)
    if device.type == "cuda":
        require_room(name, needed, torch.cuda.mem_get_info(device)[0], f"memory on {device}")
    else:
        require_room(name, needed, available_memory())
    # Most CPUs multiply several rows far faster in float32, so they use it where it fits.
    is_roomy = device.type == "cpu" and 4 * weights + needed < 0.9 * available_memory()
    return torch.float32 if is_roomy else "auto"


@contextmanager
def _transformers_errors(name: str, folder: Path) -> Iterator[None]:
    """Silence its log, and shorten its errors."""
    log: Any = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    except Exception as error:  # Each model and each quantiser fails in its own way.
        refuse_other_adapters(folder)  # transformers loads only some of them.
        raise BlockdraftError(
            f"transformers cannot load {name} ({first_line(error)}); it must be a causal language "
            "model that this version knows, since remote code is not run"
        ) from error
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def adopt(model: Any, name: str, *, compiled: bool = False) -> TorchTarget[Any]:
    if hasattr(model, "get_base_model"):  # PEFT puts its adapters inside the base model's layers.
        if model.active_peft_config.is_prompt_learning:
            raise BlockdraftError("prompt-learning adapters are not supported; use LoRA or its kin")
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel) or not model.get_output_embeddings():
        raise BlockdraftError(
            f"the model is a {type(model).__name__}; "
            "give a hub id, a folder, or a transformers causal language model"
        )
    model.eval()
    if DenseTarget.supports(model):
        target = DenseTarget(model, name, compiler="inductor" if compiled else None)
        if target.device.type == "cuda":
            target.record_graphs(Recorder(target.device))
        return target
    if compiled:
        raise BlockdraftError(
            "--compile needs a Llama, Mistral, Qwen2, Qwen3 or SmolLM3 model on one device, "
            "without sliding windows; drop it"
        )
    return GeneralTarget(model, name)
