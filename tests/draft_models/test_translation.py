"""Guessing through text, with a draft model that knows the answer in its own tokens."""

import functools

import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from text.vocabularies import CORPUS, byte_level, llama_2
from tokenizers import pre_tokenizers

from benchmarks.replaying import FreeRows, Replay, replay
from blockdraft.draft_models.source import DraftModelSource
from blockdraft.draft_models.spelling import Spelling, share_ids
from blockdraft.draft_models.turns import Turns
from blockdraft.engine.request import Request
from blockdraft.text.sources import Parts
from blockdraft.text.tokenizer import Tokenizer

TURNS = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
CHATML = TURNS % ("<|a|>{{ m.role }}\n{{ m.content }}<|z|>\n", "<|a|>assistant\n")
THINKING = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
BRACKETS = TURNS % (
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<|z|>{% endif %}",
    "",
)
# As Llama 3 cuts: digits in threes, and line breaks with the punctuation before them.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = ("gpt-2", "llama 3", "sentencepiece")
TEXTS = {
    "prose": "".join(CORPUS[18:28]),
    "code": "def wrap(self):\n    if self.width:\n        return self.width\n    return the\n" * 2,
    "digits": "it is 1234567, 12345 or 7.\n\n" * 3,
    "spaces": "a\n\n\nb   the       width\n\t\tText  \n" * 3,
    "split characters": "the 天气 is 😀 or 龘, é and ü. " * 3,
    "markup": "<think>the width</think>\n\nthe Text <think>a</think> " * 3,
}


@functools.cache
def tokenizer(kind, template=CHATML):
    if kind == "sentencepiece":
        inner = llama_2().backend_tokenizer
    elif kind == "gpt-2":
        digits = pre_tokenizers.Digits(individual_digits=True)
        inner = byte_level(pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False)]))
        inner.add_tokens(["zzz"])  # The two byte-level ones learn the same pieces.
    else:
        words = pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
        inner = byte_level(pre_tokenizers.Sequence([words, as_bytes]))
        inner.add_tokens(["<think>", "</think>"])
    inner.add_special_tokens(["<|a|>", "<|z|>"])
    return Tokenizer(Parts(inner, {"eos_token": "<|z|>"}, {"default": template}))


class Knowing:
    """In a reader's place. It is sure of its own next token while the text is the answer's."""

    def __init__(self, own, answer, new_memory):
        self._spelling, self._end, self.new_memory = Spelling(own), own.eos_token, new_memory
        self._start = len(own.encode("Hi"))
        self._tokens = self._spelling.tokens(answer.encode())

    def read(self, readings):
        def after(tokens):
            said = self._spelling.text(tokens[self._start :])
            for count, token in enumerate(self._tokens):
                if self._spelling.text(self._tokens[:count]) == said:
                    return {token: 1.0}
            return {self._end: 1.0}

        ends = [range(len(x.tokens) - x.scored + 1, len(x.tokens) + 1) for x in readings]
        return [[after(x.tokens[:n]) for n in own] for x, own in zip(readings, ends)], 1  # noqa: B905


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("kind", "other"), [(a, b) for a in KINDS for b in KINDS if a != b])
def test_a_model_that_knows_the_text_guesses_it_in_any_tokens(
    target, monkeypatch, caplog, kind, other, name
):
    monkeypatch.setattr("blockdraft.draft_models.source.share_ids", lambda *_: False)
    theirs, own = tokenizer(kind, THINKING), tokenizer(other)
    source = DraftModelSource(target, own, theirs, theirs.inner.get_vocab_size())
    source.reader = Knowing(own, TEXTS[name], source.reader.new_memory)
    prompt = theirs.encode("Hi", thinking=False)
    answer = Spelling(theirs).tokens(TEXTS[name].encode())
    least = 2.4 if name in ("digits", "markup") else 4  # There, one token may be five of its own.
    recording = Replay([*prompt, *answer]), Request(prompt, len(answer))
    assert replay(FreeRows([source], 6, lookup=False), [recording]) > least
    assert not caplog.text


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.text(st.sampled_from("ab 1\n\t.天气😀é"), max_size=12), st.integers(0, 3), st.integers(0, 3)
)
def test_spelling_keeps_every_byte_even_of_cut_characters(kind, text, start, end):
    spelling, data = Spelling(tokenizer(kind)), text.encode()[start : -end or None]
    assert spelling.text(spelling.tokens(data)) == spelling.text(spelling.unfinished(data)) == data


@pytest.mark.parametrize("template", [CHATML, THINKING, BRACKETS])
@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_is_retold_in_the_draft_models_template(kind, template):
    theirs, own = tokenizer(kind, template), Tokenizer.adopt(tiny.tokenizer())
    turns = [("system", "Be brief."), ("user", "A 天"), ("assistant", "B"), ("user", "C")]
    messages = [{"role": role, "content": x} for role, x in turns[template is BRACKETS :]]
    spelling, thinking = Spelling(theirs), False if template is THINKING else None
    prompt = spelling.text(theirs.encode(messages, thinking=thinking)) + b"So far"
    assert Turns(theirs, spelling, own).retell(prompt) == (own.encode(messages), b"So far")


def test_a_raw_prompt_stays_raw():
    theirs, own = tokenizer("llama 3"), tokenizer("gpt-2")
    start, text = Turns(theirs, Spelling(theirs), own).retell(b"Once upon")
    assert text == b"Once upon" and len(start) == 1


def test_only_the_same_ordinary_tokens_share_ids():
    padded = tiny.tokenizer()
    padded.add_tokens(["<think>"])
    plain = Tokenizer.adopt(tiny.tokenizer())
    assert share_ids(plain, Tokenizer.adopt(padded))
    assert not share_ids(plain, tokenizer("gpt-2"))
    assert not share_ids(tokenizer("sentencepiece"), tokenizer("gpt-2"))
