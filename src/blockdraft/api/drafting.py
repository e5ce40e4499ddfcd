"""From what `--drafter` names to a proposer."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from blockdraft.api.automatic import Choice, choices, obtain
from blockdraft.api.source import Source
from blockdraft.backends.memory import require_room
from blockdraft.backends.native.drafter import NativeDrafter
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.prediction import NativeHead, load_head
from blockdraft.backends.native.relay import NativeRelay
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.backends.protocols import LoadedTarget
from blockdraft.draft_models.catalog import DraftModel, draft_models_for
from blockdraft.draft_models.parallel import ParallelSource, mask_token
from blockdraft.draft_models.source import DraftModelSource
from blockdraft.draft_models.spelling import share_ids
from blockdraft.drafters.catalog import find_drafter, thinking_of
from blockdraft.drafters.checkpoint import DrafterCheckpoint, is_language_model
from blockdraft.drafters.rare import character_tokens
from blockdraft.drafters.trial import ScaleTrial
from blockdraft.engine.propose.chain import ChainProposer, HeadChainProposer
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.propose.sources.base import GuessSource
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.engine.propose.sources.head import HeadSource
from blockdraft.engine.propose.speculation import TreeProposer, free_sources
from blockdraft.engine.protocols import Drafter
from blockdraft.errors import BlockdraftError, Unsupported
from blockdraft.formats.hub import locate
from blockdraft.heads.finding import is_head, local_head, published_head, read_head
from blockdraft.models.checkpoint import TargetCheckpoint
from blockdraft.system import available_memory
from blockdraft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Drafting:
    """The ways of drafting for one model."""

    target: LoadedTarget
    tokenizer: Tokenizer

    def proposer(self, name: Name, *, lookup: bool = True, paper: bool = False) -> Proposer:
        if not isinstance(name, str | os.PathLike):
            raise BlockdraftError(f"drafter is {name!r}; give a name, or 'none' for no drafter")
        if name == "none" and not paper:
            return Proposer()
        if refusal := self.target.refusal:
            raise BlockdraftError(f"{refusal}; use --drafter none")
        if paper:
            return self._as_in_paper(name)
        sources = self.automatic(lookup=lookup) if name == "auto" else self._named(name)
        if not (sources or lookup):
            raise _nothing_for("--no-lookup needs a trained drafter or a draft model")
        return self.combined(*sources, lookup=lookup)

    def combined(self, *sources: GuessSource, lookup: bool = True) -> TreeProposer:
        return TreeProposer([*free_sources(lookup=lookup), *sources], forks=self.target.forks)

    def drafter(self, checkpoint: DrafterCheckpoint) -> Drafter[Any]:
        checkpoint.check_shape(self.target.identity)
        target: Any = self.target
        require_room(checkpoint.name, checkpoint.tensors.nbytes, target.available_memory())
        if not isinstance(target, NativeTarget):
            from blockdraft.backends.pytorch.dense.drafter import load_drafter

            return load_drafter(checkpoint, target)
        if checkpoint.config.relay_size:
            return NativeRelay(checkpoint, target)
        expected = () if checkpoint.ranking else character_tokens(self.tokenizer)
        return NativeDrafter(checkpoint, target, expected)

    def block_source(self, drafter: DrafterCheckpoint | Name) -> BlockSource:
        checkpoint = (
            drafter if isinstance(drafter, DrafterCheckpoint) else DrafterCheckpoint(drafter)
        )
        loaded = self.drafter(self._checked(checkpoint))
        scales = checkpoint.embedding_scales(self.target.identity)
        return BlockSource(ScaleTrial(loaded, scales) if len(scales) > 1 else loaded)

    def head(self, name: Name = "head", *, exact: bool = False) -> NativeHead:
        """A prediction head. "head" is the model's own."""
        if not isinstance(target := self.target, NativeTarget):
            raise BlockdraftError(
                "a prediction head runs on the native back end; use that, or another drafter"
            )
        model = target.checkpoint
        source = local_head(model) if name == "head" else locate(name)
        if not source and (repo := published_head(model)):
            source = locate(repo)
        if not source:
            raise BlockdraftError(
                f"{model.identity.name} has no prediction head in its files; "
                "give --drafter a file that has one, or drop the option"
            )
        checkpoint = read_head(source, model)
        require_room("the prediction head", checkpoint.weights.elements, available_memory())
        return load_head(checkpoint, target, character_tokens(self.tokenizer), exact=exact)

    def draft_model(self, name: Name) -> DraftModelSource:
        """It runs on the native back end, wherever the target does."""
        if isinstance(self.target, NativeTarget):
            runtime = self.target.runtime
        else:
            import torch

            runtime = Runtime(torch.get_num_threads())
        return load_draft_model(name, runtime, self.tokenizer, self.target.vocab_size)

    @property
    def usual_draft_model(self) -> DraftModel | None:
        return next(iter(draft_models_for(self._checkpoint)), None) if self._checkpoint else None

    def automatic(self, *, lookup: bool = True) -> list[GuessSource]:
        """The models that `auto` runs."""
        return obtain(self._choices, self._load, lookup=lookup)

    @property
    def _choices(self) -> list[Choice]:
        return choices(self.target.identity, self._checkpoint)

    @property
    def _checkpoint(self) -> TargetCheckpoint | None:
        return self.target.checkpoint if isinstance(self.target, NativeTarget) else None

    def _load(self, choice: Choice) -> GuessSource:
        loaders: dict[str, Callable[[str], GuessSource]] = {
            "drafter": self.block_source,
            "head": lambda name: HeadSource(self.head(name)),
            "draft_model": self.draft_model,
        }
        return loaders[choice.kind](choice.name)

    def untrained(self, name: Name) -> list[GuessSource]:
        """The prediction head and the draft model that `--drafter` means, if any."""
        if name == "auto":
            wanted = [choice for choice in self._choices if choice.kind != "drafter"]
            return obtain(wanted, self._load, announce=False)
        if name in ("lookup", "none"):
            return []
        if self._is_head(name):
            return [HeadSource(self.head(name))]
        return [self.draft_model(name)] if is_language_model(name, self.target.identity) else []

    def _named(self, name: Name) -> list[GuessSource]:
        return [] if name == "lookup" else self.untrained(name) or [self.block_source(name)]

    def _is_head(self, name: Name) -> bool:
        identity = self.target.identity
        return name == "head" or (
            is_language_model(name, identity) and is_head(locate(name), identity)
        )

    def _as_in_paper(self, name: Name) -> Proposer:
        if name == "auto":
            name = next((x.name for x in self._choices[:1] if x.kind == "head"), name)
        if name not in ("auto", "lookup", "none") and self._is_head(name):
            return HeadChainProposer(self.head(name, exact=True))
        if not (checkpoint := find_drafter(name, self.target.identity)):
            raise _nothing_for("--paper needs a trained drafter")
        return ChainProposer(self.drafter(self._checked(checkpoint).as_in_paper()))

    def _checked(self, checkpoint: DrafterCheckpoint) -> DrafterCheckpoint:
        checkpoint.check_shape(self.target.identity)
        checkpoint.warn_of_differences(self.target.identity, self.tokenizer.template_digest)
        learnt = thinking_of(checkpoint)
        if learnt is not None and self.tokenizer.thinks_by_default is (not learnt):
            flag = "--thinking" if learnt else "--no-thinking"
            logger.info("this drafter was trained with %s, and is fastest with that flag", flag)
        return checkpoint


def load_draft_model(
    name: Name, runtime: Runtime, tokenizer: Tokenizer, vocab_size: int
) -> DraftModelSource:
    """For a target with this tokenizer, and so many logits."""
    source = Source(name)
    try:
        checkpoint = source.checkpoint()
    except Unsupported as error:
        raise BlockdraftError(f"{error.obstacle}, so {name} cannot draft; name another") from error
    precision = Precision.for_drafting(checkpoint)
    require_room(source.name, precision.packed_bytes(checkpoint, runtime), available_memory())
    own, mask = source.tokenizer(), mask_token(source.path, checkpoint.spec.vocab_size)
    model = NativeTarget(checkpoint, runtime, precision)
    if mask is not None and share_ids(own, tokenizer):
        return ParallelSource(model, own, tokenizer, vocab_size, mask)
    return DraftModelSource(model, own, tokenizer, vocab_size)


def _nothing_for(need: str) -> BlockdraftError:
    return BlockdraftError(f"{need}; name one with --drafter, or drop the option")
