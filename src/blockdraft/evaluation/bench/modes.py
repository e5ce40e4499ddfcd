"""The ways of answering that a benchmark compares: an engine here, or someone's server."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from blockdraft.api.generation import Chunk, Generator
from blockdraft.api.loading import Model
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request

if TYPE_CHECKING:
    from blockdraft.evaluation.endpoint import Endpoint


@dataclass
class Outcome:
    """One answer, and what it took."""

    text: str
    tokens: int
    first_token_seconds: float
    seconds: float  # End to end.
    decode_seconds: float = 0.0  # Answers that run together split their time by their tokens.
    # A server reveals none of these.
    token_ids: list[int] | None = None
    passes: list[int] = field(default_factory=list)  # The tokens that each one added.
    parts: dict[str, float] = field(default_factory=dict)  # Seconds, by part of a step.
    group: object = field(default_factory=object)  # The same for answers that ran together.


Mode = Callable[[Sequence[Request]], list[Outcome]]  # The requests run at the same time.


def local(model: Model, proposer: Proposer) -> Mode:
    generator = Generator(model, proposer)

    def outcome(results: list[Chunk | Exception]) -> Outcome:
        if isinstance(last := results[-1], Exception):
            raise last
        done = last.completion
        assert done
        passes = [len(chunk.token_ids) for chunk in results[1:] if isinstance(chunk, Chunk)]
        seconds = done.prefill_seconds, done.prefill_seconds + done.decode_seconds
        return Outcome(done.text, len(done.token_ids), *seconds, 0, done.token_ids, passes)

    def run(requests: Sequence[Request]) -> list[Outcome]:
        results: list[list[Chunk | Exception]] = [[] for _ in requests]
        generator.engine.seconds.clear()
        proposer.drafting_seconds = 0
        for request, own in zip(requests, results, strict=True):
            generator.submit(request, own.append)
        while generator.engine.jobs:
            generator.step()
        parts = {**generator.engine.seconds, "draft": proposer.drafting_seconds}
        return _share_time([outcome(own) for own in results], parts)

    return run


def remote(model: Model, endpoint: "Endpoint") -> Mode:
    def ask(request: Request) -> Outcome:
        started, text, times, tokens = time.perf_counter(), "", [], 0
        with endpoint.explained():
            for event in endpoint.client.completions.create(
                **endpoint.arguments(model, request),
                stream=True,
                stream_options={"include_usage": True},
            ):
                if event.choices:
                    times.append(time.perf_counter() - started)
                    text += event.choices[0].text
                if event.usage:
                    tokens = event.usage.completion_tokens
            tokens = tokens or len(model.tokenizer.encode_text(text))
            return Outcome(text, tokens, times[0], times[-1])

    def run(requests: Sequence[Request]) -> list[Outcome]:
        with ThreadPoolExecutor(len(requests)) as pool:
            return _share_time(list(pool.map(ask, requests)), {})

    return run


def _share_time(outcomes: list[Outcome], parts: dict[str, float]) -> list[Outcome]:
    decoding = max(x.seconds for x in outcomes) - min(x.first_token_seconds for x in outcomes)
    tokens = max(1, sum(x.tokens - 1 for x in outcomes))
    for outcome in outcomes:
        share = (outcome.tokens - 1) / tokens
        outcome.decode_seconds, outcome.group = share * decoding, outcomes[0].group
        outcome.parts = {name: share * seconds for name, seconds in parts.items()}
    return outcomes
