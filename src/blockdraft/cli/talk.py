"""One conversation in `chat`: its turns, which of them fit the context, and its answers."""

from bisect import bisect_left
from collections.abc import Iterator

import typer

from blockdraft.amounts import counted
from blockdraft.api.generation import Chunk, Completion
from blockdraft.api.llm import LLM
from blockdraft.api.options import NO_LIMIT, Options, layered, token_limit
from blockdraft.cli.documents import joined
from blockdraft.cli.terminal import inert, note, stream_with_progress, write
from blockdraft.engine.tree import Source
from blockdraft.serving.tools.parser import Parser, Span, plain_parser
from blockdraft.text.template import Message

COLOURS = {"drafter": "green", "head": "blue", "draft_model": "yellow"}
COLOURS |= {"lookup": "cyan", "grammar": "magenta"}
_SAMPLE = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]


class Talk:
    def __init__(self, llm: LLM, options: Options, system: str | None, coloured: bool) -> None:
        """A model with no chat template continues each message by itself, and may never stop."""
        self._llm, self._coloured, self._has_turns = llm, coloured, bool(llm.tokenizer.template)
        self._options = layered({"max_tokens": NO_LIMIT}, options) if self._has_turns else options
        self.start([{"role": "system", "content": system}] if system else [])

    @property
    def messages(self) -> list[Message]:
        return [*self._opening, *self._history]

    def start(self, messages: list[Message]) -> None:
        """Go on from these messages, in place of all earlier ones."""
        opening = [message for message in messages[:1] if message["role"] == "system"]
        self._check(opening, self._options)
        self._opening = opening
        self._history = messages[len(opening) :]  # Alternating questions and answers.
        self._forgotten = 0  # Of those, the ones that the model no longer sees.
        self.attached: list[str] = []  # Texts for the next question.

    def clear(self) -> None:
        self.start(self._opening)

    def set_thinking(self, is_on: bool) -> None:
        self._check(self._opening, options := self._options | Options(thinking=is_on))
        self._options = options

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": joined(*self.attached, text)}
        self.attached = []
        if not self._has_turns:
            self._forgotten = len(self._history)
        turns = [*self._history, question]
        start = self._first_to_fit(turns)
        prompt = [*self._opening, *turns[start:]]
        stream = stream_with_progress(self._llm, prompt, self._options)
        if dropped := (start - self._forgotten) // 2:
            oldest = "oldest turn is" if dropped == 1 else f"{dropped} oldest turns are"
            note(f"the context is full, so the {oldest} forgotten")
        parser = plain_parser(self._llm.tokenizer, self._llm.tokenize(prompt, **self._options))
        self._history, self._forgotten = [*turns, self._show(stream, parser)], start

    def _check(self, opening: list[Message], options: Options) -> None:
        """Refuse now what would make every answer fail."""
        self._llm.stream([*opening, *(_SAMPLE if self._has_turns else _SAMPLE[:1])], **options)

    def _first_to_fit(self, turns: list[Message]) -> int:
        """Where the newest messages begin that leave room for an answer.

        Dropping any forces a full prefill, so enough are dropped to last several turns.
        """

        def fits(start: int, limit: int) -> bool:
            prompt = [*self._opening, *turns[start:]]
            return self._llm.count_tokens(prompt, **self._options) <= limit

        context = self._llm.context_length
        limit = context - min(token_limit(self._options) or context, context // 4)
        if fits(self._forgotten, limit):
            return self._forgotten
        starts = range(self._forgotten, len(turns), 2)
        return starts[bisect_left(starts[:-1], True, key=lambda x: fits(x, context * 2 // 3))]

    def _show(self, stream: Iterator[Chunk], parser: Parser) -> Message:
        """Print an answer as it comes, and return it even if it was interrupted."""
        answer = {"role": "assistant", "content": ""}
        try:
            for chunk in stream:
                for piece, source in zip(chunk.pieces, chunk.sources, strict=True):
                    self._add(answer, parser.feed(piece), source)
                if chunk.completion:
                    self._add(answer, parser.feed("", last=True), "target")
                    write("\n")
                    note(self._summary(chunk.completion))
        except KeyboardInterrupt:
            note("\nstopped")
        return answer

    def _add(self, answer: dict[str, str], spans: list[Span], source: Source) -> None:
        """Thoughts are no result, so they go to stderr."""
        colour = COLOURS.get(source) if self._coloured else None
        for kind, text in spans:
            if kind == "reasoning":
                typer.secho(inert(text), fg=colour, dim=True, nl=False, err=True)
                answer["reasoning_content"] = answer.get("reasoning_content", "") + text
                continue
            if "reasoning_content" in answer and not answer["content"]:
                note("\n")
            if colour:
                typer.secho(inert(text), fg=colour, nl=False, color=True)
            else:
                write(text)
            answer["content"] += text

    def _summary(self, done: Completion) -> str:
        tokens = len(done.token_ids)
        parts = [f"{counted(tokens, 'token')}, {done.tokens_per_second:.1f} tokens/s"]
        if (passes := done.steps + 1) < tokens:
            parts.append(f"with draft tokens the model ran {passes} times instead of {tokens}")
        elif done.rejected_guesses:
            parts.append("draft tokens saved no work")
        if done.finish_reason == "length":
            is_full = done.prompt_tokens + tokens == self._llm.context_length
            cause = "the full context" if is_full else "the length limit (--max-tokens sets it)"
            parts.append(f"cut short by {cause}")
        return "; ".join(parts)
