"""A Llama or Qwen3 folder: its settings, and its weights checked against them."""

from pathlib import Path

from blockdraft.formats.fields import Fields
from blockdraft.formats.safetensors import Tensors
from blockdraft.models.decoder import DecoderConfig
from blockdraft.models.identity import Identity, fingerprint
from blockdraft.models.rotary import KINDS

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def why_not_native(config: Fields) -> str | None:
    """The feature, if any, that keeps a well-formed model off the native back end."""
    if "quantization_config" in config:
        return "a quantised checkpoint does not run"
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    for what, value, known in [
        ("architecture", config.values.get("model_type"), ("llama", "qwen3")),
        ("activation", config.values.get("hidden_act", "silu"), ("silu",)),
        ("rotary scaling", rope.get("rope_type") or rope.get("type") or "default", KINDS),
    ]:
        if value not in known:
            return f"the {what} {value} does not run"
    return None


class TargetCheckpoint:
    def __init__(self, name: str, folder: Path) -> None:
        config = Fields.read(folder / "config.json")
        self.decoder = decoder = DecoderConfig.read(config, default_rotary_base=10_000)
        eos_tokens = config.integers("eos_token_id", ())
        if (generation := folder / "generation_config.json").exists():
            eos_tokens += Fields.read(generation).integers("eos_token_id", ())

        self.tensors = tensors = Tensors(folder)
        # As in transformers, a stored head wins over a config that says it is tied.
        tied = config.flag("tie_word_embeddings") and HEAD not in tensors
        self.head_name = EMBEDDING if tied else HEAD
        table = (decoder.vocab_size, decoder.hidden_size)
        shapes = {EMBEDDING: table, self.head_name: table} | decoder.shapes("model.")
        tensors.check(shapes, redundant=("rotary_emb.inv_freq",))
        self.identity = Identity(
            name=name,
            fingerprint=fingerprint(tensors.shapes, tensors.floats, 0),
            last_fingerprint=fingerprint(tensors.shapes, tensors.floats, decoder.layers - 1),
            vocab_size=decoder.vocab_size,
            hidden_size=decoder.hidden_size,
            head_dim=decoder.head_dim,
            layers=decoder.layers,
            max_positions=config.integer("max_position_embeddings"),
            eos_tokens=frozenset(eos_tokens),
        )
