"""Any transformers causal model, run through its own forward pass and its own cache."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockdraft.backends.pytorch.cache import GeneralCache
from blockdraft.backends.pytorch.target import TorchTarget, visibility
from blockdraft.backends.pytorch.tensors import upload
from blockdraft.engine.protocols import Segment
from blockdraft.errors import BlockdraftError

# Families known to take positions and visibility from their arguments alone. Others get chains.
_TREE_FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gpt2"}
_DELTA_NET_FAMILIES = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}


class GeneralTarget(TorchTarget[GeneralCache]):
    batch_size = 1

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        family, arguments = self.config.model_type, inspect.signature(model.forward).parameters
        # A loaded model that brings its own code may use the second name.
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        if self._cache_argument not in arguments or model.config.is_encoder_decoder:
            raise BlockdraftError(
                f"the architecture {family} has no key-value cache that blockdraft can drive; "
                "choose a decoder-only model with attention layers"
            )
        self._trims_logits = "logits_to_keep" in arguments
        lists = (x for x in model.get_decoder().modules() if isinstance(x, nn.ModuleList))
        self._layers: list[Any] = list(
            next((x for x in lists if len(x) == self.identity.layers), ())
        )
        self._recurrent = [
            index
            for index, layer in enumerate(self._layers)
            if family in _DELTA_NET_FAMILIES and hasattr(layer, "linear_attn")
        ]
        probe = self.new_cache(0)
        masked = self.config._attn_implementation in ("sdpa", "eager")
        self.forks = family in _TREE_FAMILIES and probe.keeps_every_key and masked
        if not probe.can_roll_back:
            self.refusal = f"the architecture {family} has a state that cannot be rolled back"

    def new_cache(self, expected_length: int) -> GeneralCache:
        return GeneralCache(self.model.config, self._recurrent)

    def forward(
        self, segments: Sequence[Segment[GeneralCache]], taps: tuple[int, ...]
    ) -> list[tuple[Tensor, Tensor]]:
        return [self._forward(segment, taps) for segment in segments]

    def _forward(
        self, segment: Segment[GeneralCache], taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        cache, tree, num_logits, _ = segment
        rows, options = len(tree), {self._cache_argument: cache.inner}
        if tree.depths[-1] < rows - 1:
            visible = upload(visibility(tree, cache.length, cache.length + rows), self.device)
            mask = torch.zeros_like(visible, dtype=self.dtype)
            options["attention_mask"] = mask.masked_fill(~visible, -torch.inf)[None, None]
            options["position_ids"] = cache.length + upload(tree.depths, self.device)[None]
        if self._trims_logits and self.identity.layers - 1 not in taps:
            options["logits_to_keep"] = max(num_logits, 1)

        cache.expect(rows, max(num_logits - 1, 0))
        with self._capturing(taps) as captured:
            tokens = upload(tree.tokens, self.device)[None]
            output = self.model(tokens, use_cache=True, **options)
        logits = output.logits[0, output.logits.shape[1] - num_logits :]
        features = [captured[tap][0].to(self.device) for tap in taps]
        return logits, torch.cat(features, dim=-1) if taps else logits.new_empty(rows, 0)

    @contextmanager
    def _capturing(self, taps: tuple[int, ...]) -> Iterator[dict[int, Tensor]]:
        captured: dict[int, Tensor] = {}

        def keep(tap: int, module: nn.Module, arguments: Any, output: Any) -> None:
            x = arguments if module is self.head else output
            captured[tap] = x if isinstance(x, Tensor) else x[0]

        with ExitStack() as hooks:
            for tap in taps:  # The last layer's is normed: it is what the head reads.
                module = self.head if tap == self.identity.layers - 1 else self._layers[tap]
                hooks.enter_context(module.register_forward_hook(partial(keep, tap)))
            yield captured
