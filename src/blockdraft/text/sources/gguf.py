"""The tokenizer in a GGUF file's metadata, rebuilt to give the ids of the model's own."""

import re
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from blockdraft.errors import BlockdraftError, first_line
from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.header import damaged
from blockdraft.formats.gguf.ollama import chat_of
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.text.sources import SPACE, Parts, sentencepiece_decoder
from blockdraft.text.sources.splitting import SPLITTINGS
from blockdraft.text.templates import template_for

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # The types of token.
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # Where a file does not give them.
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file lacks generation_config.json's list of end tokens, so they are also known by their text.
_ENDINGS = re.compile(
    r"<\|(eot_id|eom_id|eot|im_end|end|endoftext|end_of_text|return|call|observation)\|>"
    r"|<(end_of_turn|end_of_utterance|eos|EOT|turn\||\|tool_response)>"
    r"|<\uff5cend.of.sentence\uff5c>|<\|?(fim.pad|repo_?name|file_sep)\|?>"
)
_TURN_MARKER = re.compile(r"<[|\uff5c].+>|<start_of_turn>")


def read_gguf(file: GgufFile, template: str | None = None) -> Parts:
    templates, lacks_template = ({"default": template}, False) if template else _templates(file)
    vocabulary = _Vocabulary(file, str(templates.get("default")))
    try:
        inner = vocabulary.build()
    except BlockdraftError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(file.source, f"its tokenizer: {first_line(error)!r}") from error
    ids = {name: vocabulary.token_id(role) for role, name in _NAMED.items()}
    named = {name: vocabulary.tokens[token] for name, token in ids.items() if token is not None}
    start = next(iter(inner.encode("").ids), None)  # As in llama.cpp, add_bos_token holds in chat.
    return Parts(inner, named, templates, vocabulary.end_tokens(), start, lacks_template)


def _templates(file: GgufFile) -> tuple[dict[str, Any], bool]:
    """The file's own, or one that stands in for Ollama's; and whether none could."""
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    own = {name: file.metadata[key] for name, key in keys.items() if key in file.metadata}
    if own.get("default", "") != "" or (chat := chat_of(file.source, file.metadata)) is None:
        return own, False
    ours = template_for(file.metadata, chat)
    return ({"default": ours}, False) if ours else (own, True)


class _Vocabulary:
    def __init__(self, file: GgufFile, template: str) -> None:
        self._path, self._fields = file.source, Fields(file.metadata, file.source)
        self._model = self._fields.choice(_KEY + "model", ("gpt2", "llama", "gemma4"))
        self.tokens: list[str] = self._list("tokens", str)
        self._types: list[int] = [*self._list("token_type", int, len(self.tokens))]
        for token in self._markers(template):  # Some converters did not know what they are.
            if self._types[token] == _NORMAL:
                self._types[token] = _CONTROL
        self._added = [i for i, kind in enumerate(self._types) if _UNKNOWN <= kind <= _USER_DEFINED]
        size = len(self.tokens)
        while size and self._types[size - 1] == _UNUSED:  # The converter's names for spare rows.
            size -= 1
        self._ids = dict(zip(self.tokens, range(size), strict=False))
        if len(self._ids) < size:
            raise damaged(self._path, "a token occurs twice in its vocabulary")

    def build(self) -> tokenizers.Tokenizer:
        inner, adds_bos = self._byte_level() if self._model == "gpt2" else self._sentencepiece()
        inner.add_tokens([self._added_token(token) for token in self._added])
        bos = self.token_id("bos")
        if bos is not None and (self._flag("add_bos_token", adds_bos) or self._model == "gemma4"):
            start = {"id": "bos", "ids": [bos], "tokens": [self.tokens[bos]]}
            inner.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
        return inner

    def token_id(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None
        token = self._fields.values.get(f"{_KEY}{role}_token_id", default)
        return token if type(token) is int and 0 <= token < len(self.tokens) else None

    def end_tokens(self) -> frozenset[int]:
        ends = {token for token in self._added if _ENDINGS.fullmatch(self.tokens[token])}
        if (end := self._ids.get("</s>")) is not None and self._types[end] == _CONTROL:
            ends.add(end)  # In other vocabularies it is HTML.
        if "<|return|>" in self._ids:  # gpt-oss goes on after the end of a thought.
            ends.discard(self._ids.get("<|end|>"))
        given = map(self.token_id, _ENDING_ROLES)
        return frozenset(ends | {token for token in given if token is not None})

    def _markers(self, template: str) -> list[int]:
        """The tokens that give a conversation its structure, whatever type the file gives them."""
        named = {*map(self.token_id, ("bos", *_ENDING_ROLES))}
        return [
            token
            for token, text in enumerate(self.tokens)
            if text.startswith("<")
            and text.endswith(">")
            and (
                token in named
                or _ENDINGS.fullmatch(text)
                or (_TURN_MARKER.fullmatch(text) and text in template)
            )
        ]

    def _byte_level(self) -> tuple[tokenizers.Tokenizer, bool]:
        name = self._fields.values.get(_KEY + "pre", "default")
        if not (rule := SPLITTINGS.get(str(name))):
            raise BlockdraftError(
                f"{self._path} uses the pre-tokenizer {name!r:.40}, which blockdraft does not "
                "know; use a newer GGUF file of this model, or its safetensors"
            )
        inner = tokenizers.Tokenizer(BPE(self._ids, self._merges(), ignore_merges=rule.whole_words))
        if self._flag("normalizer.nfc", rule.composes):
            inner.normalizer = normalizers.NFC()
        inner.pre_tokenizer, inner.decoder = rule.pre_tokenizer(), decoders.ByteLevel()
        return inner, rule.adds_bos

    def _sentencepiece(self) -> tuple[tokenizers.Tokenizer, bool]:
        merges = self._merges() if self._model == "gemma4" else self._merges_by_score()
        unknown = self.token_id("unknown")
        options: dict[str, Any] = {} if unknown is None else {"unk_token": self.tokens[unknown]}
        model = BPE(self._ids, merges, fuse_unk=True, byte_fallback=True, **options)
        inner = tokenizers.Tokenizer(model)
        prefixed = self._flag("add_space_prefix", self._model == "llama")
        # Most put a space after each control token. Mistral's with [INST] as a token do not.
        usual = "first" if "[INST]" in self._ids else "always"
        if (
            prefixed
            and self._fields.values.get(_KEY + "metaspace.prepend_scheme", usual) == "first"
        ):
            inner.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        else:
            steps = [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
            inner.normalizer = normalizers.Sequence(steps)
        inner.decoder = sentencepiece_decoder(strips_prefix=prefixed)
        return inner, True

    def _merges(self) -> list[Any]:
        merges = self._list("merges", str)
        merge, token = (max(map(len, map(str.encode, texts))) for texts in (merges, self._ids))
        if merge > token + 1:  # The library would panic.
            raise damaged(self._path, "a merge in its vocabulary makes no token")
        return [tuple(merge.split(" ")) for merge in merges]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the highest score."""
        scores = self._list("scores", float | int, len(self.tokens))
        normal = [token for token, kind in enumerate(self._types) if kind == _NORMAL]
        pieces = [self.tokens[token] for token in sorted(normal, key=lambda token: -scores[token])]
        known = set(pieces)
        return [
            (left, right)
            for piece in pieces
            for cut in range(1, min(len(piece), 256))
            if (left := piece[:cut]) in known and (right := piece[cut:]) in known
        ]

    def _added_token(self, token: int) -> AddedToken:
        text = self.tokens[token]
        # Phi-3's turn markers swallow the white space after them, which its files do not record.
        is_phi = self._model == "llama" and "<|placeholder1|>" in self._ids
        swallows = is_phi and text not in ("<unk>", "<s>", "<|endoftext|>")
        special = self._types[token] != _USER_DEFINED
        return AddedToken(text, rstrip=swallows, normalized=False, special=special)

    def _flag(self, key: str, default: bool) -> bool:
        return self._fields.flag(_KEY + key, default)

    def _list(self, key: str, kind: Any, length: int | None = None) -> list[Any]:
        """The items of a GGUF array all have one type."""
        values = self._fields.values.get(_KEY + key)
        if not (isinstance(values, list) and values and isinstance(values[0], kind)):
            raise damaged(self._path, f"it has no usable {_KEY}{key}")
        if length not in (None, len(values)):
            raise damaged(self._path, f"{_KEY}{key} has {len(values)} items for {length} tokens")
        return values
