"""The drafter in a run's folder, from its first save to its card."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from blockdraft.api.loading import Model
from blockdraft.drafters import registry
from blockdraft.drafters.catalog import bundled_drafter, published_drafter
from blockdraft.drafters.checkpoint import SIDE_FILE, DrafterCheckpoint, save_drafter
from blockdraft.files import read_json, write_json
from blockdraft.formats.safetensors import WEIGHTS
from blockdraft.training.data.corpus import Example
from blockdraft.training.gain import Gain, measure_gain
from blockdraft.training.optim.trainer import Trainer, Validation
from blockdraft.training.output.card import draw_curve, write_card
from blockdraft.training.output.folder import CARD, CURVE, RunFolder
from blockdraft.training.output.metrics import Metrics

logger = logging.getLogger(__name__)


class SavedDrafter:
    """Once a run has finished, only a drafter that validates better takes the place of its own.

    Extending a run raises the learning rate again, so its next saves are often worse.
    """

    def __init__(
        self,
        folder: RunFolder,
        trainer: Trainer,
        held_out: Sequence[Example],
        side: Mapping[str, Any],
    ) -> None:
        self._folder, self._trainer, self._held_out, self._side = folder, trainer, held_out, side
        path = folder.path
        # Format 1 did not record where it finished, but wrote its card only then.
        if (path / CARD).exists() and (path / SIDE_FILE).exists():
            steps = read_json(path / SIDE_FILE).get("training", {}).get("steps")
            folder.update(finished_at=folder.record.get("finished_at", steps))
        self._is_guarded = "finished_at" in folder.record and (path / WEIGHTS).exists()

    @property
    def is_finished(self) -> bool:
        return self._is_guarded and self._folder.record["finished_at"] == self._trainer.step

    def validate(self, metrics: Metrics) -> Validation | None:
        if not self._held_out:
            return None
        trainer = self._trainer
        validation = trainer.validate(self._held_out).rounded()
        metrics.add(trainer.step, seconds=round(trainer.seconds), **validation._asdict())
        logger.info("step %d: held-out tau %s, by position %s", trainer.step, *validation)
        return validation

    def save(self, validation: Validation | None, *, is_last: bool) -> None:
        trainer = self._trainer
        if self._is_guarded and validation:
            if validation.tau < self._tau_to_beat:
                logger.info("keeping the earlier drafter, whose tau is %s", self._tau_to_beat)
                return
            self._tau_to_beat = validation.tau
        elif self._is_guarded and not is_last:
            return
        work = {"minutes": round(trainer.seconds / 60, 1), "steps": trainer.step}
        side = {**self._side, "training": self._side["training"] | work}
        side["training"]["anchors"] = trainer.anchors
        if validation:
            side["validation"] = validation._asdict()
        save_drafter(
            self._folder.path, self._folder.record["config"], trainer.student.stored(), side
        )

    def finish(self, model: Model, seconds: float) -> None:
        """Measure the drafter for about `seconds`, describe it, and register it if it helps."""
        folder, identity = self._folder, model.target.identity
        if self.is_finished:
            logger.info("this run has already finished; more --minutes or steps extend it")
            return
        registered = registry.registered_drafter(identity)
        rival = registered.folder if registered else None
        gain = measure_gain(model, folder.path, rival, self._held_out, seconds)
        if gain:
            speedups = {
                "speedup": gain.drafter.speedup,
                "untrained_speedup": gain.untrained.speedup,
            }
            side = read_json(folder.path / SIDE_FILE)
            write_json(
                folder.path / SIDE_FILE, side | {k: round(x, 2) for k, x in speedups.items()}
            )
            logger.log(logging.INFO if gain.helps else logging.WARNING, "%s", gain.describe())
        drafter = DrafterCheckpoint(folder.path)
        draw_curve(folder.metrics, folder.path / CURVE)
        write_card(folder, drafter, gain)
        folder.update(finished_at=self._trainer.step)
        tau, start = (
            drafter.side.section("validation").get("tau"),
            folder.record.get("starting_tau"),
        )
        if tau and start and tau <= start:
            logger.warning("its tau of %s is no better than the %s of --init", tau, start)
        if gain and gain.helps:
            _offer(model, drafter, gain)

    @cached_property
    def _tau_to_beat(self) -> float:
        """Measured afresh, since a run that answers more also holds more out."""
        weights = DrafterCheckpoint(self._folder.path).tensors
        return self._trainer.validate(self._held_out, weights).rounded().tau


def _offer(model: Model, drafter: DrafterCheckpoint, gain: Gain) -> None:
    """A drafter that ships or is published has seen far more kinds of prompts, so it stays."""
    identity = model.target.identity
    if bundled_drafter(identity) or published_drafter(identity):
        logger.info("--drafter auto stays the model's own; name this one to use it")
    elif gain.rival and not gain.drafter.beats(gain.rival):
        logger.info(
            "--drafter auto stays the one registered earlier, which is about as good or better"
        )
    else:
        try:
            logger.info("--drafter auto now finds it, in %s", registry.register(drafter))
        except OSError as error:
            logger.warning("cannot register it (%s), so name it with --drafter", error)
