"""A prompt in the target's chat template, put into the draft model's own.

The turns are found in the prompt itself, so it does not matter who wrote it, or how.
"""

import re
from contextlib import suppress

from blockdraft.arrays import shared_length
from blockdraft.draft_models.spelling import Spelling
from blockdraft.engine.propose.sources.base import Gram
from blockdraft.errors import BlockdraftError
from blockdraft.text.tokenizer import Tokenizer

_CONTENT = "Qzq"
_START, _END = 1 << 10, 1 << 13  # Bytes.


class Turns:
    def __init__(self, target: Tokenizer, spelling: Spelling, draft: Tokenizer) -> None:
        self._draft = draft
        self._roles: dict[bytes, str] = {}  # By the text that opens a turn.
        if target.template and draft.template:
            with suppress(BlockdraftError, ValueError):  # The template cannot hold a conversation.
                self._roles = _openers(target, spelling)
        self._openers = _any_of([*self._roles])
        self._markers = _any_of([*map(spelling.piece, target.turn_markers)])

    def retell(self, prompt: bytes) -> tuple[list[int], bytes]:
        """The draft model's tokens as far as the answer's start, and the text after that."""
        draft, (opening, *parts) = self._draft, self._openers.split(prompt)
        roles, texts = ["system", *map(self._roles.get, parts[::2])], [opening, *parts[1::2]]
        if roles[-1] == "assistant":
            contents = [self._plain(x).decode(errors="replace") for x in texts[:-1]]
            contents[0] = contents[0].lstrip().removeprefix("system")
            turns = zip(roles, map(str.strip, contents), strict=False)
            messages = [{"role": role, "content": text} for role, text in turns if text]
            with suppress(BlockdraftError):
                return draft.encode(messages, thinking=_no_thinking(draft)), texts[-1]
        start = draft.encode_text("", add_special_tokens=True) or draft.encode_text("\n")
        return start, self._plain(prompt)

    def _plain(self, text: bytes) -> bytes:
        """Without turn markers, and without more of its middle than a draft model could see."""
        if len(text) > _START + _END:
            text = text[:_START] + text[-_END:]
        return self._markers.sub(b"\n", text)


def _openers(tokenizer: Tokenizer, spelling: Spelling) -> dict[bytes, str]:
    """What a sample conversation has before both of its questions, and after both.

    In ChatML, those are `<|im_start|>user\\n` and `<|im_end|>\\n<|im_start|>assistant\\n`.
    """
    messages = [{"role": role, "content": _CONTENT} for role in ("user", "assistant", "user")]

    def gaps(thinking: bool | None) -> list[Gram]:
        text = spelling.text(tokenizer.encode(messages, thinking=thinking))
        return [spelling.tokens(gap) for gap in text.split(_CONTENT.encode())]

    first, answer, question, last = gaps(_no_thinking(tokenizer))
    ends = (question[start:] for start in range(len(question) + 1))
    asks = next(end for end in ends if spelling.text(first).endswith(spelling.text(end)))
    marked = (n for n, token in enumerate(asks) if token in tokenizer.turn_markers)
    asks = asks[next(marked, 0) :]
    answers = last[: min(shared_length(last, other) for other in (answer, gaps(None)[-1]))]
    # All of `last` may hold an empty thought, which would only puzzle the draft model.
    roles = [(asks, "user"), (answers, "assistant"), (last, "assistant")]
    return {text: role for tokens, role in roles if (text := spelling.text(tokens).lstrip())}


def _no_thinking(tokenizer: Tokenizer) -> bool | None:
    return False if tokenizer.has_thinking_switch else None


def _any_of(texts: list[bytes]) -> re.Pattern[bytes]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(b"(%b)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))
