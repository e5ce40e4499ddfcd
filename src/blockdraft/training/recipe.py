"""Every setting of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from blockdraft.drafters.designs import DESIGNS
from blockdraft.engine.sampling import Sampling
from blockdraft.errors import BlockdraftError
from blockdraft.models.identity import Identity

_SAMPLED_EVERY = 5
_SAMPLED_TEMPERATURE = 0.7
_LONG_EVERY = 8 * _SAMPLED_EVERY
_VALIDATION_EVERY = 32
_THINKING_EVERY = 3

# The settings that shape the drafter, which a warm start takes from its checkpoint.
DESIGN_SETTINGS = (
    *("arch", "width", "layers", "block_size", "taps", "window", "heads", "mlp_size"),
    *("selector_rank", "selector_top_k"),
)
_CHOICES = {
    "arch": tuple(DESIGNS),
    "thinking": ("default", "mixed", "on", "off"),
    "loss": ("dpace", "decay"),
    "optimizer": ("soap", "adamw"),
    "schedule": ("linear", "cosine"),
    "precision": ("auto", "bfloat16", "float32"),
}
_ABOVE_ZERO = {
    *("taps", "selector_rank", "selector_top_k", "prompt_tokens", "answer_tokens"),
    *("anchors", "batch", "learning_rate"),
}


@dataclass(frozen=True)
class Recipe:
    """docs/training.md describes each setting. `suited_settings` changes some for a new run."""

    # The drafter. A size of 0 is left to the plan.
    arch: str = "dflash2"
    width: int = 0
    layers: int = 0
    block_size: int = 0
    taps: int = 5
    window: int = 256
    heads: int = 0
    mlp_size: int = 0
    selector_rank: int = 256
    selector_top_k: int = 128
    vocabulary: int = 8192
    # The answers.
    answer_share: float = 0.0
    answers: int = 0
    cache_gb: float = 40.0
    prompt_tokens: int = 256
    answer_tokens: int = 256
    long_tokens: int = 1000
    thinking: str = "default"
    # The optimisation.
    loss: str = "dpace"
    label_temperature: float = 0.5
    trained_vocabulary: int = 4096
    anchors: int = 128
    batch: int = 4
    optimizer: str = "soap"
    schedule: str = "linear"
    learning_rate: float = 2e-3
    weight_decay: float = 0.1
    precision: str = "auto"
    steps: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _CHOICES:
                valid, wanted = value in _CHOICES[name], " or ".join(_CHOICES[name])
            elif name not in _ABOVE_ZERO:
                valid, wanted = 0 <= value < 2**31, "0 or more"
            else:
                valid, wanted = 0 < value < 2**31, "above 0"
            if name == "answer_share" and valid:
                valid, wanted = value < 1, "below 1"
            if not valid:
                raise BlockdraftError(f"the setting {name} is {value!r}; it must be {wanted}")

    def updated(self, settings: Mapping[str, object]) -> "Recipe":
        """A copy with these settings, whose values may still be text."""
        types: dict[str, Any] = {field.name: field.type for field in fields(self)}
        changes: dict[str, Any] = {}
        for name, value in settings.items():
            if name not in types:
                raise BlockdraftError(f"{name!r} is not a setting; choose from {', '.join(types)}")
            try:
                changes[name] = types[name](value)
            except (TypeError, ValueError) as error:
                wanted = "a whole number" if types[name] is int else "a number"
                raise BlockdraftError(f"the setting {name} is {value!r}; give {wanted}") from error
        return replace(self, **changes)

    def sampling(self, number: int) -> Sampling:
        """How the prompt at this place in the run's order is answered."""
        sampled = number % _SAMPLED_EVERY == _SAMPLED_EVERY - 1
        return Sampling(_SAMPLED_TEMPERATURE * sampled, seed=(self.seed << 32) + number)

    def thinks(self, number: int) -> bool | None:
        """The thinking mode of this answer; None leaves it to the chat template."""
        mixed = number % _THINKING_EVERY == 0
        return {"mixed": mixed, "on": True, "off": False}.get(self.thinking)

    def runs_on(self, number: int) -> bool:
        """Whether the model writes past the end of this answer, taking both sides of the chat."""
        return self.long_tokens > 0 and number % _LONG_EVERY == _LONG_EVERY - 1

    @staticmethod
    def answerer(number: int, processes: int) -> int:
        """Which process answers a prompt. The turns shift, or one would get every long answer."""
        return (number + number // _LONG_EVERY) % processes

    @staticmethod
    def is_held_out(number: int) -> bool:
        return number % _VALIDATION_EVERY == _VALIDATION_EVERY - 1


def paper_settings(target: Identity) -> dict[str, object]:
    return {
        **{"arch": "dflash", "layers": 5, "block_size": 16, "taps": 5, "window": 0},
        **{"heads": -(-target.hidden_size // target.head_dim), "mlp_size": 3 * target.hidden_size},
        **{"vocabulary": 0, "trained_vocabulary": 0, "label_temperature": 0, "loss": "decay"},
        **{"prompt_tokens": 1024, "answer_tokens": 2048, "long_tokens": 0, "anchors": 512},
        **{"optimizer": "adamw", "schedule": "cosine", "learning_rate": 6e-4},
    }
