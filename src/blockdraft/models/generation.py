"""How a model's makers want it sampled."""

from collections.abc import Iterable
from pathlib import Path

from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.reader import GgufFile

# Each setting's name in a GGUF file, and the range outside which it is ignored.
_SETTINGS = {
    "temperature": ("temp", 0, 1000),
    "top_k": ("top_k", 0, 2**31),
    "top_p": ("top_p", 1e-9, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("penalty_repeat", 0.01, 100),
}


def sampling_defaults(source: Path | GgufFile) -> dict[str, float]:
    if isinstance(source, GgufFile):
        given = {x: source.metadata.get(f"general.sampling.{y[0]}") for x, y in _SETTINGS.items()}
    else:
        path = source / "generation_config.json"
        given = Fields.read(path).values if path.exists() else {}
        if given.get("do_sample") is False:
            given["temperature"] = 0
    return {
        name: int(value) if name == "top_k" else round(value, 6)  # A file holds 0.6 as a float32.
        for name, (_, low, high) in _SETTINGS.items()
        if isinstance(value := given.get(name), int | float) and low <= value <= high
    }


def suppressed_tokens(
    settings: Iterable[Fields], vocab_size: int, key: str = "suppress_tokens"
) -> frozenset[int]:
    """Ids past the vocabulary are dropped, as transformers and llama.cpp drop them."""
    return frozenset(x for each in settings for x in each.integers(key, ()) if x < vocab_size)
