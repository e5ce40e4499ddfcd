"""The tokenizer in a model's folder, read as transformers reads it.

transformers itself takes longer to import than a small model takes to load and answer.
"""

from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from blockdraft.errors import BlockdraftError, first_line, require_extra
from blockdraft.formats.fields import Fields
from blockdraft.text.sources import SPACE, Parts, sentencepiece_decoder

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # New ones get ids in this order.
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"},
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>"},
}
# For these families transformers takes tokenizer.json as it is, whatever class the config names.
_CLASSLESS = ("mistral", "ministral", "mixtral", "phi3", "phimoe", "granite")


def read_folder(folder: Path, template: str | None = None) -> Parts:
    path = folder / "tokenizer.json"
    older = any((folder / name).exists() for name in ("tokenizer.model", "merges.txt"))
    try:
        if older and not path.exists():
            require_extra("torch", "converting an older tokenizer", "transformers")
            from transformers import AutoTokenizer

            return adopt(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), template)
        inner = tokenizers.Tokenizer.from_buffer(path.read_bytes().removeprefix(BOM_UTF8))
    except Exception as error:  # The libraries raise nothing narrower.
        raise BlockdraftError(
            f"cannot read {path} ({first_line(error)}); save the model's tokenizer there"
        ) from error

    config = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config = config.overlaid(_optional(folder / "special_tokens_map.json").values)
    kind = str(config.values.get("tokenizer_class")).removesuffix("Fast")
    family = str(_optional(folder / "config.json").values.get("model_type"))
    byte_level = isinstance(inner.decoder, tokenizers.decoders.ByteLevel)
    if family.startswith(_CLASSLESS) or (kind == "LlamaTokenizer" and byte_level):
        kind = ""
    if kind == "LlamaTokenizer":
        _place_spaces(inner, config)
    defaults = _CLASS_DEFAULTS.get(kind, {}).items()
    named = {k: text for k, text in defaults if inner.token_to_id(text) is not None}
    named |= _named_tokens(config)
    try:
        _add_tokens(inner, folder, config, named)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BlockdraftError(
            f"the tokens listed in {config.source} are unusable ({first_line(error)}); restore it"
        ) from error
    return Parts(inner, _texts(named), _by_name(template) or _saved_templates(folder, config))


def adopt(tokenizer: Any, template: str | None = None) -> Parts:
    """Copy a transformers tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BlockdraftError("the tokenizer must be a fast one from transformers")
    inner = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    templates = _by_name(template or tokenizer.chat_template)
    return Parts(inner, _texts(tokenizer.special_tokens_map), templates)


def _optional(path: Path) -> Fields:
    return Fields.read(path) if path.exists() else Fields({}, path)


def _place_spaces(inner: tokenizers.Tokenizer, config: Fields) -> None:
    """For Llama 2's kind, the config overrules tokenizer.json on where a space is put."""
    prefixed = config.flag("add_prefix_space", True)
    scheme = "never" if not prefixed else "always" if config.flag("legacy") else "first"
    inner.normalizer = None
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    inner.decoder = sentencepiece_decoder(strips_prefix=prefixed)


def _named_tokens(config: Fields) -> dict[str, Any]:
    """Each is a string, or an object with its `content` and options."""
    more = config.values.get("extra_special_tokens")
    keys = [f"{role}_token" for role in _ROLES] + [k for k in config.values if k.endswith("_token")]
    named = {key: config.values.get(key) for key in keys} | (more if isinstance(more, dict) else {})
    return {key: token for key, token in named.items() if token and isinstance(token, str | dict)}


def _texts(named: Mapping[str, Any]) -> dict[str, str]:
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _add_tokens(
    inner: tokenizers.Tokenizer, folder: Path, config: Fields, named: Mapping[str, Any]
) -> None:
    """Tokens may be declared beside tokenizer.json. They take the next free ids, in order."""
    extra = config.values.get("extra_special_tokens")
    listed = extra if extra and isinstance(extra, list) else None
    given = [*named.values(), *(listed or config.values.get("additional_special_tokens", ()))]
    specials = [_token(token, special=True) for token in given]
    texts = {token.content for token in specials}
    present = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    for token in _declared(folder, config, texts, present):
        if repr(present.get(token.content)) != repr(token):
            inner.add_tokens([token])
            present[token.content] = token
    inner.add_tokens([token for token in specials if token.content not in present])


def _declared(
    folder: Path, config: Fields, specials: set[str], present: Mapping[str, AddedToken]
) -> Iterator[AddedToken]:
    if "added_tokens_decoder" in config:
        declared = config.section("added_tokens_decoder")
        yield from (_token(declared[key]) for key in sorted(declared, key=int))
        return
    ids = _optional(folder / "added_tokens.json").values
    for text in sorted(ids.keys() - present.keys(), key=ids.__getitem__):
        yield AddedToken(text, normalized=text not in specials, special=text in specials)


def _token(saved: Any, **overrides: bool) -> AddedToken:
    saved = {"content": saved} if isinstance(saved, str) else saved
    options = {name: saved[name] for name in _TOKEN_OPTIONS if name in saved}
    return AddedToken(saved["content"], **options | overrides)


def _saved_templates(folder: Path, config: Fields) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    templates = {}
    for name, path in files.items():
        try:
            templates[name] = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise BlockdraftError(f"{path} is not UTF-8; save it as UTF-8") from error
    if "chat_template" not in config:  # Some multimodal models keep it for their processor.
        config = _optional(folder / "chat_template.json")
    return templates or _by_name(config.values.get("chat_template"))


def _by_name(source: Any) -> dict[str, Any]:
    """A config has one template, or several by name."""
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        return {str(entry.get("name")): entry.get("template") for entry in source}
    return source if isinstance(source, dict) else {"default": source} if source else {}
