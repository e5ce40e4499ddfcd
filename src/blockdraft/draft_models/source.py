"""A draft model as a source of guesses: what it reads of each job, and what it keeps."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from blockdraft.backends.native.target import NativeTarget
from blockdraft.draft_models.reader import Memory, Reader, Reading
from blockdraft.draft_models.spelling import share_ids
from blockdraft.draft_models.transcript import SharedIds, Transcript
from blockdraft.draft_models.translation import Translation, Translator
from blockdraft.engine.prefixes import block_ends
from blockdraft.engine.propose.sources.base import Evidence, Gram, GuessSource, Opinion
from blockdraft.engine.propose.sources.distribution import Distribution
from blockdraft.engine.request import Job
from blockdraft.text.tokenizer import Tokenizer

_WINDOW = 768  # Tokens. It keeps the first eighth, and when it is full, drops the next half.
_LONGEST_BRANCH = 96
_LONGEST_GAP = 32  # Of the tokens that were written without it, it reads only the last so many.
_ROWS_PER_TOKEN_LEFT = 24  # With more to read before its first guess, it cannot pay.
_SPARING_ROWS = 192  # The same for all jobs together, where the target's rows are dear.
_KEPT = 3  # Finished jobs' caches.
# By whether the choice is greedy, and whether another model has an opinion too.
_PRIORS = {
    (True, False): {"first": -0.7, "later": -0.8, "unlisted": 0.8, "seen": 0.4, "matched": -1}
    | {"odds": 2.6, "matched_odds": -0.3, "long_odds": -0.7},
    (True, True): {"first": 0, "later": -0.3, "unlisted": 0.9, "seen": 0.2, "matched": -0.6}
    | {"odds": 1.7, "matched_odds": 0.1, "long_odds": -0.4},
    (False, False): {"first": -1.6, "later": -1.4, "unlisted": -0.3, "seen": 0.5, "matched": -0.7}
    | {"odds": 0.7, "matched_odds": 0.4, "long_odds": -0.3}
    | {"noisy_odds": 1.7, "matched_noisy_odds": -0.6, "long_noisy_odds": -0.7},
    (False, True): {"first": -0.5, "later": -0.4, "unlisted": 0.5, "seen": 0.1, "matched": -0.6}
    | {"odds": 0.5, "matched_odds": 0.1, "long_odds": -0.2}
    | {"noisy_odds": 1.4, "matched_noisy_odds": -0.2, "long_noisy_odds": -0.4},
}


@dataclass
class _Text:
    transcript: Transcript
    seen: set[int]
    noted: int  # How many of the job's tokens these hold.
    memory: Memory | None = None
    read: int = 0  # How many tokens were settled at its last pass.


class DraftModelSource(GuessSource):
    """It does nothing for a job until a step asks, so the first token does not wait for it."""

    name = "draft_model"
    is_model = studies = True

    def __init__(
        self, model: NativeTarget, own: Tokenizer, target: Tokenizer, target_vocab_size: int
    ) -> None:
        self.reader, self._target_size = Reader(model), target_vocab_size
        self._new_transcript: Callable[[Sequence[int]], Transcript]
        if share_ids(own, target):
            self._new_transcript = partial(SharedIds, min(model.vocab_size, target_vocab_size))
        else:
            translator = Translator(target, own, model.identity.eos_tokens | own.eos_tokens)
            self._new_transcript = partial(Translation, translator)
        self._longest = min(_LONGEST_BRANCH, model.max_positions // 4)
        self._window = min(_WINDOW, model.max_positions - self._longest)
        self._start = self._window // 8
        self._control_tokens = list(own.control_tokens)
        self._texts: dict[Job, _Text] = {}
        self._kept = deque[tuple[Hashable, Memory]](maxlen=_KEPT)

    def prior(self, *, greedy: bool, models: int) -> Evidence:
        return _PRIORS[greedy, models > 1]

    def open(self, job: Job) -> None:
        pass

    def close(self, job: Job) -> None:
        if (text := self._texts.pop(job, None)) and text.memory:
            text.memory.cache.retire()
            self._kept.append((job.request.cache_salt, text.memory))

    def held_bytes(self, job: Job) -> int:
        text = self._texts.get(job)
        return self.reader.model.cache_bytes(len(text.memory.tokens)) if text and text.memory else 0

    def begin(self, jobs: Sequence[Job], *, sparing: bool) -> list[Job]:
        most = _SPARING_ROWS / max(len(jobs), 1) if sparing else math.inf
        return [job for job in jobs if job.max_depth and self._can_pay(job, most)]

    def opinion(self, job: Job, path: Gram) -> Opinion | None:
        text = self._texts[job]
        likely = text.transcript.following(path[1:])
        likely = {x: share for x, share in likely.items() if share and x < self._target_size}
        if not likely:
            return None
        logits = np.log(np.fromiter(likely.values(), np.float64)).astype(np.float32)
        return Distribution(self.name, job, path, np.fromiter(likely, np.int64), logits, text.seen)

    def study(self, paths: Mapping[Job, Gram]) -> int:
        asked, readings = [], []
        for job, path in paths.items():
            transcript = (text := self._texts[job]).transcript
            branch = transcript.unread(path[1:])
            if branch is not None and len(branch) <= self._longest:
                settled, scored = self._in_view(text), transcript.unknown(branch)
                memory, text.memory = text.memory or self._recalled(job, settled), None
                readings.append(Reading(memory, [*settled, *branch], scored, len(settled) - 1))
                asked.append((text, branch))
        results, rows = self.reader.read(readings)
        for (text, branch), reading, own in zip(asked, readings, results, strict=True):
            text.transcript.learn(branch, own)
            text.memory = reading.memory  # Only now, so that a failed pass leaves none to be kept.
        return rows

    def _updated(self, job: Job) -> _Text:
        if not (text := self._texts.get(job)):
            prompt = job.request.prompt
            text = self._texts[job] = _Text(self._new_transcript(prompt), set(prompt), len(prompt))
            text.read = len(text.transcript.settled)
        if new := job.tokens[text.noted :]:
            text.transcript.extend(new)
            text.seen.update(new)
            text.noted += len(new)
        return text

    def _can_pay(self, job: Job, most_unread: float) -> bool:
        text = self._updated(job)
        unread = 0 if text.memory else min(text.read, self._window)
        most = min(_ROWS_PER_TOKEN_LEFT * job.max_depth, most_unread)
        return text.transcript.is_fluent and unread <= most

    def _in_view(self, text: _Text) -> list[int]:
        """Cut the settled tokens down. The cuts of a conversation's turns fall in one place."""
        settled, stride = text.transcript.settled, self._window // 2
        del settled[text.read : -_LONGEST_GAP]
        if (excess := len(settled) - self._window) > 0:
            del settled[self._start : self._start + math.ceil(excess / stride) * stride]
        text.read = len(settled)
        return settled

    def _recalled(self, job: Job, tokens: list[int]) -> Memory:
        """A saving shows in the time, so reuse follows the rules of the target's prefix cache."""
        own = [pair for pair in self._kept if pair[0] == job.request.cache_salt]
        if not (own and job.cached_tokens):
            return self.reader.new_memory()
        controls = np.flatnonzero(np.isin(tokens, self._control_tokens)) + 1
        # The text may have been cut after its start, so a block begins there too.
        ends = block_ends(np.append(controls, self._start), self._window)
        ends = ends[(ends != self._start) | np.isin(ends, controls)]
        lengths = [int(ends[ends <= memory.shares(tokens)][-1]) for _, memory in own]
        salt, like = own[lengths.index(length := max(lengths))]
        if 2 * length > len(like.tokens):  # This job goes on from it, and will take its place.
            self._kept.remove((salt, like))
        return self.reader.new_memory(like, length)
