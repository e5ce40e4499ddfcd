"""One loaded model as the server runs it, with its share of the memory."""

import logging
from dataclasses import replace

from blockdraft.amounts import counted, size_text
from blockdraft.api.generation import Generator
from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.api.scheduler import default_memory
from blockdraft.backends.native.target import NativeTarget
from blockdraft.engine.prefix_folder import PrefixFolder
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.propose.roster import Roster
from blockdraft.serving.limits import Limits
from blockdraft.serving.metrics import Metrics
from blockdraft.serving.task import Planner
from blockdraft.serving.worker import Worker
from blockdraft.system import used_memory

logger = logging.getLogger(__name__)

_PREFIX_TOKENS = 40_000  # An agent's conversation, with the drafter's features.
_PREFIX_TEXTS = 4  # Or so many shorter ones, each with its own windows and states.


class Served:
    """`defaults` are the server's own, which go over the model's."""

    def __init__(
        self,
        model: Model,
        proposer: Proposer,
        limits: Limits,
        defaults: Options,
        metrics: Metrics,
        prefix_folder: PrefixFolder | None,
    ) -> None:
        self.model, self._prefix_folder, target = model, prefix_folder, model.target
        context = min(limits.context or target.max_positions, target.max_positions)
        free, prefix_bytes = target.available_memory(), limits.prefix_cache_bytes
        if prefix_bytes is None:
            tokens = min(_PREFIX_TOKENS, max(2 * context, _PREFIX_TOKENS // 4)) // _PREFIX_TEXTS
            prefix_bytes = min(_PREFIX_TEXTS * target.cache_bytes(tokens), free // 4)
        asked = min(target.cache_bytes(context), free - prefix_bytes) if limits.context else 0
        cache_bytes = limits.cache_bytes or max(default_memory(target), asked)
        limits = replace(limits, cache_bytes=cache_bytes, context=context)
        self.planner = Planner(model, limits, defaults)
        self.worker = Worker(
            Generator(model, proposer, prefix_bytes, prefix_folder), limits, metrics
        )
        logger.info(
            "loaded %s: context of %s tokens; %s; %s; %s in use, and up to %s for running answers "
            "and %s for earlier prompts",
            *(model.name, f"{self.planner.context:,}", _running(model), _drafting(proposer)),
            *map(size_text, (used_memory(), cache_bytes, prefix_bytes)),
        )
        self._warn(context, defaults)
        self.worker.start()

    def close(self) -> None:
        self.worker.stop()
        if self._prefix_folder:
            self._prefix_folder.flush()  # After SIGTERM, Python would not wait for it.

    def _warn(self, context: int, defaults: Options) -> None:
        name, tokenizer = self.model.name, self.model.tokenizer
        if self.planner.context < context:
            megabytes = (self.model.target.cache_bytes(context) >> 20) + 1
            logger.warning(
                f"memory shortens the context of %s from {context:,} tokens to "
                f"{self.planner.context:,}; all of it needs --cache-mb {megabytes}",
                name,
            )
        always_thinks = "think" in tokenizer.template_source and not tokenizer.has_thinking_switch
        if always_thinks and defaults.get("thinking") is False:
            logger.warning("%s has no switch for thinking, so it may think anyway", name)


def _running(model: Model) -> str:
    if not isinstance(target := model.target, NativeTarget):
        return "in PyTorch"
    return counted(target.runtime.threads, "thread")


def _drafting(proposer: Proposer) -> str:
    if not isinstance(proposer, Roster):
        return "draft tokens from drafter" if proposer.taps else "no draft tokens"
    names = [x.name.replace("_", " ") for x in proposer.sources if x.name != "grammar"]
    return f"draft tokens from {', '.join(names)}"
