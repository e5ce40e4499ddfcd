"""The draft vocabulary of an export, which lists no word that only a prompt or a few answers held.

A run's own has nearly every token of its prompts and answers. Dropping the rare ones from it
would leave telling gaps, so this one is made afresh.
"""

import logging
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path

import numpy as np

from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.formats.safetensors import Tensors

logger = logging.getLogger(__name__)

COMMON_TOKENS = "common_tokens"  # In the side file of a copy, which has no answers to count.
_FEWEST_PROMPTS = 10


def public_vocabulary(drafter: DrafterCheckpoint) -> dict[str, list[int]]:
    """Entries of a side file. What follows the common tokens owes nothing to the training data."""
    common, known, size = common_tokens(drafter), _bundled_ranking(drafter), len(drafter.ranking)
    if common is None and not known:
        logger.warning(
            "%s is without its answers, so its draft vocabulary becomes the lowest ids; "
            "export the run's own folder for a better one",
            drafter.name,
        )
    ranking = dict.fromkeys(chain(common or (), known, range(size)))
    return {"draft_vocabulary": [*ranking][:size], COMMON_TOKENS: common or []}


def common_tokens(drafter: DrafterCheckpoint) -> list[int] | None:
    """Those in the answers to many different prompts, commonest first. None if nothing tells."""
    if not (shards := sorted(drafter.folder.glob("answers/*.safetensors"))):
        return [*drafter.side.integers(COMMON_TOKENS)] if COMMON_TOKENS in drafter.side else None
    by_prompt = defaultdict[bytes, set[int]](set)
    for shard in map(Tensors, shards):
        _, prompt_lengths, lengths = shard["examples"].T
        examples = np.split(shard["tokens"], lengths.cumsum()[:-1])
        for tokens, length in zip(examples, prompt_lengths, strict=True):
            by_prompt[tokens[:length].tobytes()].update(tokens[length:].tolist())
    counts = Counter(chain.from_iterable(by_prompt.values()))
    common = (token for token, count in counts.items() if count >= _FEWEST_PROMPTS)
    return sorted(common, key=lambda token: (-counts[token], token))[: len(drafter.ranking)]


def _bundled_ranking(drafter: DrafterCheckpoint) -> tuple[int, ...]:
    """That of the drafter which ships here and which this one is, or began as."""
    names = drafter.folder.name, drafter.side.section("training").get("init")
    for folder in Path(__file__).with_name("bundled").iterdir():
        if folder.name in names:
            bundled = DrafterCheckpoint(folder)
            if bundled.config.decoder.vocab_size == drafter.config.decoder.vocab_size:
                return bundled.ranking
    return ()
