"""A whole benchmark: every set in every mode, then the sweeps, as one report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.errors import BlockdraftError
from blockdraft.evaluation.bench.comparison import (
    BASELINE,
    Comparison,
    Trial,
    counted,
    differs,
    score,
)
from blockdraft.evaluation.bench.machine import describe
from blockdraft.evaluation.bench.modes import Mode
from blockdraft.evaluation.bench.rows import pass_seconds
from blockdraft.evaluation.bench.suites import Suite, lengthened, request_of
from blockdraft.text.messages import Conversation

MEAN = "mean"
_SWEEPS: dict[str, Callable[[str], Any]] = {
    "temperature": float,
    "concurrency": int,
    "context": int,
    "thinking": {"on": True, "off": False}.__getitem__,
}


class Point(NamedTuple):
    """One value of one swept setting."""

    setting: str
    value: Any


def read_sweep(text: str) -> list[Point]:
    setting, _, values = text.partition("=")
    try:
        points = [Point(setting, _SWEEPS[setting](value)) for value in values.split(",")]
        if _SWEEPS[setting] is int and min(point.value for point in points) < 1:
            raise ValueError
    except (KeyError, ValueError) as error:
        raise BlockdraftError(
            f"cannot sweep {text!r}; give temperature=0,0.7, concurrency=1,4, "
            "context=500,4000 or thinking=off,on"
        ) from error
    return points


@dataclass(frozen=True)
class _Condition:
    options: Options
    concurrency: int = 1
    context: int = 0

    def at(self, point: Point) -> "_Condition":
        if point.setting in ("concurrency", "context"):
            return replace(self, **{point.setting: point.value})
        changed: Any = {**self.options, point.setting: point.value}
        return replace(self, options=changed)


class Benchmark:
    def __init__(
        self,
        model: Model,
        modes: Mapping[str, Mode],
        suites: Sequence[Suite],
        options: Options,
        sweep: Sequence[Point],
    ) -> None:
        """Every request is checked here, before any time is spent."""
        self._model, self._modes, self._comparison = model, list(modes), Comparison(modes)
        names = [suite.name for suite in suites]
        if len({*names, MEAN}) <= len(names):
            names = [f"{number}. {name}" for number, name in enumerate(names, 1)]
        self._suites = dict(zip(names, suites, strict=True))
        self._prompts = [prompt for suite in suites for prompt in suite.conversations]
        self._base = _Condition(options)
        self._sweep = {point: self._base.at(point) for point in sweep}
        for condition in (self._base, *self._sweep.values()):
            if condition.concurrency > len(self._prompts):
                raise BlockdraftError(
                    f"a concurrency of {condition.concurrency} needs more prompts"
                )
            for prompt in self._prompts:
                request_of(model, self._opening(prompt, condition), condition.options)
        self.size = len(self._prompts) * (1 + len(self._sweep))

    def run(self, advance: Callable[[int], None]) -> dict[str, Any]:
        """`advance` is called with each number of newly finished prompts. They add up to `size`."""
        sampling = request_of(self._model, self._prompts[0], self._base.options).sampling
        costs = pass_seconds(self._model.target, sampling=sampling)  # This also warms the model up.
        answers, sets = [], self._measure(self._base, advance)
        for name, records in sets.items():
            for prompt, trial in records:
                outputs = {mode: trial[mode].text for mode in trial if differs(trial, mode)}
                outputs = {BASELINE: trial[BASELINE].text} | outputs
                asked = prompt.messages[-1]["content"]
                answers.append({"set": name, "prompt": asked, "outputs": outputs})
        report = {
            "model": self._model.target.identity.name,
            "machine": describe(self._model.target),
            "options": self._base.options,
            "pass_milliseconds": {rows: 1000 * seconds for rows, seconds in costs.items()},
            "sets": {name: self._summary({name: records}) for name, records in sets.items()},
            MEAN: self._summary(sets),
        }
        sweeps = [
            point._asdict()
            | self._summary(sets if at == self._base else self._measure(at, advance))
            for point, at in self._sweep.items()
        ]
        return report | {"sweeps": sweeps, "answers": answers}

    def _measure(
        self, condition: _Condition, advance: Callable[[int], None]
    ) -> dict[str, list[tuple[Conversation, Trial]]]:
        chats = [
            (
                name,
                self._opening(prompt, condition),
                suite.follow_ups[i] if suite.follow_ups else (),
            )
            for name, suite in self._suites.items()
            for i, prompt in enumerate(suite.conversations)
        ]
        sets: dict[str, list[tuple[Conversation, Trial]]] = {name: [] for name in self._suites}
        for start in range(0, len(chats), condition.concurrency):
            wave = chats[start : start + condition.concurrency]
            for name, prompt, trial in self._converse(wave, condition.options):
                sets[name].append((prompt, trial))
            advance(len(wave))
        return sets

    def _converse(
        self, wave: Sequence[tuple[str, Conversation, Sequence[str]]], options: Options
    ) -> Iterator[tuple[str, Conversation, Trial]]:
        """Each later turn follows plain decoding's answer."""
        while wave:
            trials = self._comparison.run([request_of(self._model, x[1], options) for x in wave])
            following = []
            for (name, prompt, later), trial in zip(wave, trials, strict=True):
                yield name, prompt, trial
                if later:
                    answer = {"role": "assistant", "content": trial[BASELINE].text}
                    turn = {"role": "user", "content": later[0]}
                    longer = replace(prompt, messages=[*prompt.messages, answer, turn])
                    following.append((name, longer, later[1:]))
            wave = following

    def _opening(self, prompt: Conversation, condition: _Condition) -> Conversation:
        if not condition.context:
            return prompt
        others = [other for other in self._prompts if other is not prompt] or [prompt]
        return lengthened(prompt, condition.context, others, self._model.tokenizer)

    def _summary(self, sets: Mapping[str, list[tuple[Conversation, Trial]]]) -> dict[str, Any]:
        trials = [[trial for _, trial in records] for records in sets.values()]
        prompts = sum(map(len, trials))
        return {
            "prompts": prompts,
            "left_out": prompts - sum(len(counted(each)) for each in trials),
            "modes": {mode: asdict(score(trials, mode)) for mode in self._modes},
        }
