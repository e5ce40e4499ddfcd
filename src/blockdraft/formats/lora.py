"""A PEFT adapter, merged into its base model's weights as they are read."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from blockdraft.errors import BlockdraftError
from blockdraft.formats.fields import Fields
from blockdraft.formats.safetensors import Tensors
from blockdraft.formats.weights import Checkpoint, Weight

ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Settings that only choose modules or steer training, and those that are applied below. Any other
# that is set makes the adapter something else than plain LoRA.
_PLAIN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "megatron_core", "eva_config"),
    *("qalora_group_size", "init_lora_weights", "r", "rank_pattern"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying"),
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B)")


class Adapted(Checkpoint):
    """`rename` turns the name of a tensor in the adapter into that of the base's."""

    def __init__(self, base: Checkpoint, folder: Path, rename: Callable[[str], str | None]) -> None:
        refuse_other_adapters(folder)
        self._config = Fields.read(folder / ADAPTER_CONFIG)
        self._base, self._adapter = base, Tensors(folder / _ADAPTER_WEIGHTS)
        self.source, self.shapes = folder, base.shapes
        self.files = [*base.files, *self._adapter.files, folder / ADAPTER_CONFIG]

        self._replaced: dict[str, str] = {}
        self._factored: dict[str, tuple[str, str, float]] = {}  # A, B and their scale.
        expected = {}
        for stored in self._adapter.shapes:
            own = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
            factor = _FACTOR.fullmatch(own)
            if not (name := rename(f"{factor[1]}.weight" if factor else own)):
                expected[stored] = self._adapter.shapes[stored]  # It adapts a vision tower.
            elif name in base and not factor:
                self._replaced[name], expected[stored] = stored, base.shapes[name]
            elif factor and "A" in factor[2] and len(base.shapes.get(name, ())) == 2:
                other = stored.removesuffix(factor[2]) + factor[2].replace("A", "B")
                rank = max([1, *self._adapter.shapes[stored][:1]])
                outputs, inputs = base.shapes[name][:: -1 if "embedding" in factor[2] else 1]
                expected |= {stored: (rank, inputs), other: (outputs, rank)}
                self._factored[name] = stored, other, self._scale(factor[1], rank)
        self._adapter.check(expected)

    def _changes(self, name: str) -> bool:
        return name in self._replaced or name in self._factored

    def format_of(self, name: str) -> str:
        if not self._changes(name):
            return self._base.format_of(name)
        # bfloat16 would round away much of a small change, and float32 would halve the speed.
        return "F32" if self._base.format_of(name) == "F32" else "F16"

    def weight(self, name: str) -> Weight:
        if not self._changes(name):
            return self._base.weight(name)
        replaced = self._replaced.get(name)
        merged = self._adapter.floats(replaced) if replaced else self._base.floats(name)
        if name in self._factored:
            a, b, scale = self._factored[name]
            change = (self._adapter.floats(b) * np.float32(scale)) @ self._adapter.floats(a)
            merged += change.T if "lora_embedding" in a else change
        return Weight.of(merged if self.format_of(name) == "F32" else merged.astype(np.float16))

    def _scale(self, module: str, rank: int) -> float:
        config, alphas = self._config, self._config.nested("alpha_pattern")
        try:
            key = next((k for k in alphas.values if re.fullmatch(rf"(.*\.)?({k})", module)), None)
        except re.error as error:
            raise config.error("alpha_pattern", "keyed by regular expressions") from error
        alpha = config.number("lora_alpha", 8) if key is None else alphas.number(key)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)


def refuse_other_adapters(folder: Path) -> None:
    """Raise if the folder holds an adapter that is not plain LoRA."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    config = Fields.read(folder / ADAPTER_CONFIG)
    kind, start = config.values.get("peft_type"), config.values.get("init_lora_weights", True)
    faults = [f"peft_type {kind}"] * (kind != "LORA")
    faults += [f"init_lora_weights {start}"] * (start not in _STARTS_THAT_KEEP_THE_BASE)
    faults += [key for key, value in config.values.items() if value and key not in _PLAIN]
    if faults:
        raise BlockdraftError(
            f"{config.source} has {faults[0]:.60}, and only plain LoRA is merged at load; "
            "merge it with PEFT's merge_and_unload, and save the result"
        )
