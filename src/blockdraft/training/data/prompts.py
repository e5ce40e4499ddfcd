"""The prompts of a run in their fixed order: the user's, or ones that the target writes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from blockdraft.api.loading import Model
from blockdraft.api.options import model_rules
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling
from blockdraft.errors import BlockdraftError
from blockdraft.text.messages import Conversation
from blockdraft.text.tokenizer import Prompt
from blockdraft.training.data.answering import answer, concurrency_of, shared_length
from blockdraft.training.data.corpus import Corpus
from blockdraft.training.processes import Processes
from blockdraft.training.recipe import Recipe

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
_INVENTED_TOKENS = 64
_OPENING_TOKENS = 16  # Of a base model's own text, which it then continues.
# Left to itself a chat model asks mostly for advice, so some of its turns are begun for it.
_LEADS = (
    *("", "Write a Python function that", "", "Solve this word problem. A"),
    *("Write a program that", "", "Find the value of"),
)


class PromptSource:
    def __init__(
        self,
        model: Model,
        prompts: Sequence[Conversation],
        recipe: Recipe,
        corpus: Corpus,
        processes: Processes,
    ) -> None:
        self.unusable = 0  # Prompts met so far that were too long, repeated or refused.
        self._model, self._prompts, self._recipe, self._corpus = model, prompts, recipe, corpus
        self._processes = processes
        # What the chat template puts before a user's first words, in each thinking mode.
        pairs = ([self._encode(number, text) for text in "a1"] for number in range(2))
        self.openings = list(dict.fromkeys(tuple(a[: shared_length(a, b)]) for a, b in pairs))

    def requests(self, is_over: Callable[[], bool]) -> Iterator[tuple[int, Request]]:
        """This process's share of the numbered requests that the corpus has no answer to yet."""
        model, recipe = self._model, self._recipe
        for number, tokens in self._given() if self._prompts else self._invented(is_over):
            opening = max(shared_length(tokens, opening) for opening in self.openings)
            longest = min(opening + recipe.prompt_tokens, model.target.max_positions - 3)
            if not 0 < len(tokens) <= longest:
                self.unusable += 1
                continue
            length, ends = recipe.answer_tokens, model.eos_tokens
            if recipe.runs_on(number):
                length, ends = recipe.long_tokens, frozenset()
            yield number, Request(tokens, length, recipe.sampling(number), ends, model_rules(model))

    def _is_due(self, number: int) -> bool:
        is_ours = self._recipe.answerer(number, self._processes.size) == self._processes.rank
        return is_ours and number not in self._corpus

    def _encode(
        self, number: int, prompt: Prompt, tools: list[dict[str, Any]] | None = None
    ) -> list[int]:
        thinking = self._recipe.thinks(number)
        try:
            return self._model.tokenizer.encode(prompt, thinking=thinking, tools=tools)
        except BlockdraftError:
            return []

    def _given(self) -> Iterator[tuple[int, list[int]]]:
        order = np.random.default_rng(self._recipe.seed).permutation(len(self._prompts))
        for number, index in enumerate(order[: self._recipe.answers or None]):
            if self._is_due(number):
                prompt = self._prompts[index]
                yield number, self._encode(number, prompt.messages, prompt.tools)

    def _invented(self, is_over: Callable[[], bool]) -> Iterator[tuple[int, list[int]]]:
        """Sampled from an open user turn, or from the start of a document."""
        model, tokenizer, recipe = self._model, self._model.tokenizer, self._recipe
        opening, length = sorted(model.eos_tokens)[:1] or [0], _OPENING_TOKENS
        leads: list[list[int]] = [[]]
        if tokenizer.template:
            turn = tokenizer.template.render([{"role": "user", "content": _PLACEHOLDER}])
            opening = tokenizer.encode_text(turn.partition(_PLACEHOLDER)[0])
            leads, length = [tokenizer.encode_text(lead) for lead in _LEADS], _INVENTED_TOKENS
        seen = {tuple(x.tokens[: x.prompt_length].tolist()) for x in self._corpus.outlines}

        def request(number: int) -> tuple[int, Request]:
            sampling = Sampling(1.0, top_k=200, seed=1 << 63 | recipe.seed << 32 | number)
            begun = opening + leads[number % len(leads)]
            return number, Request(begun, length, sampling, model.eos_tokens, model_rules(model))

        numbers = range(recipe.answers) if recipe.answers else count()
        requests = (request(number) for number in numbers if self._is_due(number))
        concurrency = max(1, concurrency_of(model.target) // 2)
        for written in answer(model.target, (), requests, is_over, concurrency, [opening]):
            tokens = [
                t for t in written.tokens[len(opening) :].tolist() if t not in model.eos_tokens
            ]
            prompt = self._encode(written.number, tokenizer.decode(tokens).strip())
            yield written.number, [] if tuple(prompt) in seen else prompt
            seen.add(tuple(prompt))
