"""The fields that every route for answers takes, with llama-server's and vLLM's special values."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.serving.answers import Answer
from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocols import foreign
from blockdraft.serving.protocols.validation import Fields, Items
from blockdraft.serving.reply import Reply
from blockdraft.serving.task import Task

Length = Annotated[int, Field(ge=-2)]
_Stop = Annotated[str, Field(max_length=256)]
Stops = _Stop | Annotated[Items[_Stop], Field(max_length=16)]
_RANDOM_SEEDS = (-1, 2**32 - 1)
_REPEAT_LAST_N = 64  # llama-server's default.


class Body(Fields):
    HARMLESS, LACKING = foreign.HARMLESS, foreign.LACKING

    model: str | None = None
    stream: bool = False
    max_tokens: Length | None = None
    n_predict: Length | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Stops = Field([])
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(None, ge=-1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, float] = Field({}, fail_fast=True)
    speculate: bool = True
    # Requests share the prefix cache only if they agree in all of these.
    cache_salt: str | None = None
    user: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @abstractmethod
    def task(self) -> Task: ...

    @abstractmethod
    def reply(self, model: Model, answers: Sequence[Answer]) -> Reply: ...

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_pairs_and_bans(cls, biases: Any) -> Any:
        if isinstance(biases, list) and all(isinstance(x, list) and len(x) == 2 for x in biases):
            biases = {str(token): bias for token, bias in biases}
        if not isinstance(biases, dict):
            return biases
        return {token: -100 if bias is False else bias for token, bias in biases.items()}

    def _task(
        self, prompts: Sequence[Any], options: Options, *limits: int | None, **more: Any
    ) -> Task:
        """`limits` are the route's own names for max_tokens."""
        given = [n for n in (self.n_predict, *limits, self.max_tokens) if n is not None]
        limit: int | Literal["all"] | None = None
        if given:
            limit = "all" if given[0] < 0 else given[0]
        return Task(
            prompts,
            self._options() | options,
            limit,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self._salt(),
            speculate=self.speculate,
            **more,
        )

    def _salt(self) -> Hashable:
        return self.cache_salt, self.user, self.prompt_cache_key, self.safety_identifier

    def _options(self) -> Options:
        penalty, window = self._repetition()
        return Options(
            temperature=self.temperature,
            top_p=self.top_p or None,
            top_k=1 if self.top_p == 0 else self.top_k and max(self.top_k, 0),
            min_p=self.min_p,
            seed=None if self.seed in _RANDOM_SEEDS else self.seed,
            stop=stops(self.stop),
            ignore_eos=self.ignore_eos,
            repetition_penalty=penalty,
            repetition_window=window,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={token: max(-100, min(x, 100)) for token, x in self.logit_bias.items()},
        )

    def _repetition(self) -> tuple[float | None, int | None]:
        """vLLM's penalty counts the whole text, and llama-server's only its end."""
        penalty, window = self.repetition_penalty, self.repeat_last_n
        if penalty in (None, 1) and self.repeat_penalty is not None:
            penalty, window = self.repeat_penalty, _REPEAT_LAST_N if window is None else window
        elif self.repeat_penalty not in (None, 1, penalty):
            message = "repeat_penalty contradicts repetition_penalty; drop one"
            raise ApiError(400, message, "repeat_penalty")
        return penalty, None if window == -1 else window


def stops(given: str | list[str]) -> list[str]:
    return [text for text in ([given] if isinstance(given, str) else given) if text]
