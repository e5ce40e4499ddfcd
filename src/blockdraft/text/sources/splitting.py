"""How byte-level tokenizers cut text into words. A GGUF file holds only the name of its rule."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CLITIC}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts up the pieces that the one before it left.
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    composes: bool = False  # Text is first put in Unicode's NFC form,
    adds_bos: bool = False  # and after a start token, unless the file says otherwise.

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CL100K = (_by_letters(_THREE_DIGITS),)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_RULES = {
    "gpt-2 phi-2 gigachat mellum": Splitting((_GPT2,)),
    "mpt olmo": Splitting((_GPT2,), composes=True),
    # SmolLM 1 and 2, and Granite 3.
    "smollm starcoder refact codeshell minerva-7b": Splitting((_DIGIT, _GPT2)),
    "command-r": Splitting((_DIGIT, _GPT2), composes=True),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting(_CL100K, whole_words=True, adds_bos=True),
    "smaug-bpe glm4 chatglm-bpe": Splitting(_CL100K, whole_words=True),  # SmolLM3 and GLM.
    "dbrx": Splitting(_CL100K),  # Granite 4 and Phi-4.
    "stablelm2": Splitting((_by_letters(_DIGIT),)),
    "qwen2 deepseek-r1-qwen": Splitting((_by_letters(_DIGIT),), composes=True),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    # gpt-oss and Phi-4-mini.
    "gpt-4o llama4": Splitting((_by_case(_THREE_DIGITS, f"{_CLITIC}?"),), whole_words=True),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
}
SPLITTINGS = {name: rule for names, rule in _RULES.items() for name in names.split()}
