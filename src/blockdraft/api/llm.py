"""The library's front door: text in, text out."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from blockdraft.api.generation import Chunk, Completion, Generator
from blockdraft.api.loading import DEFAULT_MODEL, Model, Name, Placement
from blockdraft.api.options import Options, build_request, stop_strings
from blockdraft.engine.request import Job, Request
from blockdraft.errors import BlockdraftError
from blockdraft.text.tokenizer import Prompt


class LLM:
    """A language model that generates faster with a drafter, and writes the same text.

    Several threads may use one instance. Their requests then share passes of the model.

    Args:
        model: A hub id, a folder, or a transformers causal model that is already loaded.
        tokenizer: A transformers tokenizer. A loaded model needs one.
        drafter: "auto", "none" for plain decoding, "lookup", a hub id or a folder.
        backend: "auto", "native" or "torch".
        device: "cpu", "cuda", "cuda:1", "mps" and so on.
        threads: CPU threads; by default one for each physical core.
        compile: Compile the PyTorch step, into CUDA graphs where there are such.
        quantize: "int8" for 8-bit weights: faster, and a slightly different model.
        lookup: Whether guesses also come from earlier in the text.
        paper: Run the drafter as its authors' package does: one chain, the whole block.
        prefix_cache_mb: Memory in which to keep finished requests, for prompts that repeat them.
    """

    def __init__(
        self,
        model: Name | Any = DEFAULT_MODEL,
        drafter: Name = "auto",
        *,
        tokenizer: Any = None,
        backend: str = "auto",
        device: str | None = None,
        threads: int | None = None,
        compile: bool = False,
        quantize: str | None = None,
        lookup: bool = True,
        paper: bool = False,
        prefix_cache_mb: int = 0,
    ) -> None:
        if not isinstance(prefix_cache_mb, int) or prefix_cache_mb < 0:
            raise BlockdraftError(f"prefix_cache_mb is {prefix_cache_mb!r}; give a whole number")
        placement = Placement(backend, device, threads, compile, quantize)
        self._model = Model.load(model, placement, tokenizer)
        proposer = self._model.proposer(drafter, lookup=lookup, paper=paper)
        self._generator = Generator(self._model, proposer, prefix_cache_mb << 20)
        # Whichever thread needs tokens steps the engine, first doing what the others have asked.
        self._errands: deque[Callable[[], None]] = deque()
        self._turn = threading.Condition()
        self._stepping = False

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Answer a string or a list of messages. docs/usage.md lists the options."""
        *_, last = self.stream(prompt, **options)
        assert last.completion
        return last.completion

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Chunk]:
        """Like `generate`, a chunk at a time. Leaving the loop early cancels the request."""
        request = build_request(self._model, prompt, options)
        return self._chunks(request, stop_strings(options), bool(options.get("raw")))

    def _chunks(self, request: Request, stop: list[str], raw: bool) -> Iterator[Chunk]:
        generator, results, jobs = self._generator, deque[Chunk | Exception](), list[Job]()

        def submit() -> None:
            try:
                jobs.append(generator.submit(request, results.append, stop, raw=raw))
            except Exception as error:
                results.append(error)

        def cancel() -> None:
            for job in jobs:
                generator.cancel(job)

        self._errands.append(submit)
        try:
            while True:
                while not results:
                    self._step_unless(results)
                if isinstance(result := results.popleft(), Exception):
                    raise result
                yield result
                if result.completion:
                    return
        except BaseException:
            self._errands.append(cancel)  # The garbage collector may bring us here in mid-step.
            raise

    def _step_unless(self, results: deque[Chunk | Exception]) -> None:
        with self._turn:
            self._turn.wait_for(lambda: results or not self._stepping)
            if results:
                return
            self._stepping = True
        try:
            while self._errands:
                self._errands.popleft()()
            self._generator.step()
        finally:
            with self._turn:
                self._stepping = False
                self._turn.notify_all()
