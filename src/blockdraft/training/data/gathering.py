"""The first phase of a run: filling the corpus, within limits of time and disk."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.progress import Progress

from blockdraft.api.loading import Model
from blockdraft.drafters.config import DrafterConfig
from blockdraft.errors import BlockdraftError
from blockdraft.text.messages import Conversation
from blockdraft.training.data.answering import FeatureReader, answer, concurrency_of
from blockdraft.training.data.corpus import NO_FEATURES, Corpus, Example, stored_taps
from blockdraft.training.data.prompts import PromptSource
from blockdraft.training.interrupts import unwinding_on_termination
from blockdraft.training.output.folder import RunFolder
from blockdraft.training.planning import saving_bytes
from blockdraft.training.recipe import Recipe

if TYPE_CHECKING:
    from blockdraft.evaluation.endpoint import Endpoint

logger = logging.getLogger(__name__)

_EXAMPLES_PER_SHARD = 16
_LOG_INTERVAL = 300.0  # Seconds. A log file shows no progress bar.
_DISK_MARGIN = 1 << 30  # Left free for everyone else.


class Gatherer:
    """Reading features back is faster than computing them, so they are kept while they fit."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Conversation],
        recipe: Recipe,
        config: DrafterConfig,
        folder: RunFolder,
        endpoint: "Endpoint | None",
    ) -> None:
        self._model, self._recipe, self._folder, self._endpoint = model, recipe, folder, endpoint
        self._features = FeatureReader(model.target, stored_taps(config, model.target.identity))
        self._corpus = Corpus(folder.answers, self._features)
        self._prompt_source = PromptSource(model, prompts, recipe, self._corpus, folder.processes)
        free = folder.free_bytes() - saving_bytes(config) - _DISK_MARGIN
        self._room = min(recipe.cache_gb * 1e9 - self._corpus.nbytes, free) / folder.processes.size
        self._short = 0

    def gather(self, seconds: float, progress: Progress) -> Corpus:
        """Answer prompts until the run has spent `seconds` on that, or has its `answers`."""
        corpus, folder, wanted = self._corpus, self._folder, self._recipe.answers
        started = time.monotonic() - folder.record["answering_seconds"]
        task = progress.add_task("Answering", total=wanted or seconds, status="")
        pending: list[Example] = []
        logged = time.monotonic()

        def is_over() -> bool:
            elapsed = time.monotonic() - started
            progress.update(task, completed=len(corpus) if wanted else elapsed)
            return elapsed >= seconds and not wanted

        def store() -> None:
            nonlocal logged
            if not pending:
                return
            corpus.add(pending)
            pending.clear()
            now = time.monotonic()
            folder.update(answering_seconds=now - started)
            if is_due := folder.processes.leads and now - logged >= _LOG_INTERVAL:
                corpus.refresh()  # To count the other processes' answers.
            progress.update(task, status=(status := f"{corpus.answer_tokens:,} tokens"))
            if is_due:
                logger.info("minute %d: %d answers, %s", (now - started) / 60, len(corpus), status)
                logged = now

        folder.processes.wait()  # Nobody adds a shard while another is still listing them.
        with unwinding_on_termination():
            try:
                for example in self._examples(is_over):
                    pending.append(example)
                    if len(pending) == _EXAMPLES_PER_SHARD:
                        store()
            finally:
                store()
        progress.update(task, completed=wanted or seconds)
        folder.processes.wait()
        corpus.refresh()
        self._report()
        return corpus

    def _examples(self, is_over: Callable[[], bool]) -> Iterator[Example]:
        requests = self._prompt_source.requests(is_over)
        if self._endpoint:
            from blockdraft.training.data.remote import answer_remotely

            examples = answer_remotely(self._endpoint, self._model, requests, is_over)
        else:
            target, taps = self._model.target, self._features.taps
            openings = self._prompt_source.openings
            examples = answer(target, taps, requests, is_over, concurrency_of(target), openings)
        for example in examples:
            if example.answer_length < 2:
                self._short += 1
                continue
            self._room -= self._features.bytes_per_token * len(example.tokens)
            if self._room < 0:
                yield example._replace(features=NO_FEATURES)
            elif example.features is NO_FEATURES:
                yield example._replace(features=self._features(example.tokens))
            else:
                yield example

    def _report(self) -> None:
        if self._prompt_source.unusable or self._short:
            logger.info(
                "skipped %d prompts that were repeats, refused by the chat template or over "
                "prompt_tokens=%d, and %d answers refused or too short to learn from",
                *(self._prompt_source.unusable, self._recipe.prompt_tokens, self._short),
            )
        if self._room < 0:
            logger.info("features beyond cache_gb or the free disk are computed as they are needed")
        if all(self._recipe.is_held_out(example.number) for example in self._corpus.outlines):
            remedy = "a larger prompt_tokens" if self._prompt_source.unusable else "more --minutes"
            raise BlockdraftError(f"no prompt gave a usable answer; give {remedy} or other prompts")
