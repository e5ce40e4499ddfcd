"""`blockdraft train`: plan, answer, train and measure, leaving a usable drafter at every stage."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import Progress

from blockdraft.api.loading import Model
from blockdraft.arrays import Ints
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.config import DrafterConfig
from blockdraft.errors import BlockdraftError
from blockdraft.formats.fields import Fields
from blockdraft.text.loops import is_loop
from blockdraft.text.prompts.reader import PromptSet
from blockdraft.training import planning, trial
from blockdraft.training.data.corpus import Corpus, Example
from blockdraft.training.data.gathering import Gatherer
from blockdraft.training.data.vocabulary import choose_mask_token, rank_tokens
from blockdraft.training.design import suited_settings
from blockdraft.training.hardware import device_of, workers
from blockdraft.training.interrupts import finishing_first
from blockdraft.training.model.initial import initialise
from blockdraft.training.model.relay import student_class
from blockdraft.training.model.student import check_trainable
from blockdraft.training.optim.trainer import Trainer, saved_seconds
from blockdraft.training.output.drafter import SavedDrafter
from blockdraft.training.output.folder import RunFolder
from blockdraft.training.output.metrics import Metrics
from blockdraft.training.recipe import DESIGN_SETTINGS

if TYPE_CHECKING:
    from blockdraft.evaluation.endpoint import Endpoint

logger = logging.getLogger(__name__)

_MEASURING_SHARE, _LONGEST_MEASURING = 0.06, 180.0
_SAVES_PER_RUN, _SAVE_INTERVALS = 8, (45.0, 600.0)  # Each save is validated, too.
_VALIDATION_EXAMPLES = 48
_STARTING_EXAMPLES = 32


@dataclass(frozen=True)
class Session:
    """What may change from one command to the next without making it another run."""

    minutes: float  # For the whole run, earlier commands included.
    threads: int
    started: float  # On the monotonic clock.
    endpoint: "Endpoint | None" = None
    tensorboard: bool = False


class Run:
    """Making one checks and plans, and writes nothing. `train` needs the folder locked."""

    def __init__(
        self,
        model: Model,
        folder: RunFolder,
        sets: Sequence[PromptSet],
        settings: Mapping[str, object],
        init: DrafterCheckpoint | None,
        session: Session,
    ) -> None:
        self._model, self._folder, self._sets, self._init = model, folder, sets, init
        self._session, self._processes = session, folder.processes
        self._prompts = [prompt for prompts in sets for prompt in prompts.conversations]
        if init:
            init.check_shape(model.target.identity)
            check_trainable(init)
            if fixed := [name for name in DESIGN_SETTINGS if name in settings]:
                raise BlockdraftError(f"--init fixes the drafter's {fixed[0]}; drop one of the two")
        asked = [[*prompt.messages, *(prompt.tools or ())] for prompt in self._prompts]
        inputs = {
            "model": model.target.identity.fingerprint,
            "model's last layer": model.target.identity.last_fingerprint,
            "prompts": hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()[:16],
            "init": init and init.name,
            "chat template": model.tokenizer.template_digest if model.replaces_template else None,
        }
        defaults = suited_settings(model, init.config.arch if init else settings.get("arch"))
        self.recipe = folder.open(inputs, settings, defaults)
        if self.recipe.thinking != "default" and not model.tokenizer.has_thinking_switch:
            raise BlockdraftError("this model cannot switch thinking; drop the setting thinking")
        if self.recipe.batch < self._processes.size:
            raise BlockdraftError(f"each process needs a piece; --set batch={self._processes.size}")
        self._measuring = min(_MEASURING_SHARE * 60 * session.minutes, _LONGEST_MEASURING)
        self._working = 60 * session.minutes - self._measuring
        self._plan = self._make_plan()

    def train(self, progress: Progress) -> None:
        folder, recipe, session = self._folder, self.recipe, self._session
        spent, answering = (
            time.monotonic() - session.started,
            self._plan.answer_share * self._working,
        )
        corpus = Gatherer(
            self._model, self._prompts, recipe, self._plan.config, folder, session.endpoint
        ).gather(answering, progress)
        if not (held_out := self._held_out(corpus)):
            logger.warning("too few answers to hold any out, so nothing will be measured")
        examples = [x for x in corpus.outlines if not recipe.is_held_out(x.number)]
        known = self._init.ranking if self._init else ()
        ranked = rank_tokens(examples, self._model.target.vocab_size, known)
        with workers(session.threads, -(-recipe.batch // self._processes.size)) as pool:
            started = time.monotonic() - saved_seconds(folder.state) - spent
            trainer = self._trainer(corpus, examples, ranked, pool)
            drafter = SavedDrafter(folder, trainer, held_out, self._side(corpus, ranked))
            # Training also gets the time of prompts that ran out early.
            seconds = self._working - min(answering, folder.record["answering_seconds"])
            self._fit(trainer, drafter, started, seconds, progress)
        if self._processes.leads:
            drafter.finish(self._model, self._measuring / 2)

    def _make_plan(self) -> planning.Plan:
        """A continued run keeps the design and the split that it began with."""
        model, recipe, folder, session = self._model, self.recipe, self._folder, self._session
        target, record, processes = model.target, folder.record, self._processes
        with workers(1, 1):
            speeds = planning.Speeds.measure(
                target, recipe.precision, session.threads, processes.size
            )
        speeds = processes.agree(speeds)
        mask = choose_mask_token(model.tokenizer.added_tokens, model.eos_tokens, target.vocab_size)
        is_new = "config" not in record
        if is_new and self._init:
            record["config"] = self._init.fields.values
        elif is_new:
            record["config"] = planning.design(target, mask, recipe, speeds, self._working)
        config = DrafterConfig.read(Fields(record["config"], "the drafter's settings"))
        if (needed := planning.saving_bytes(config)) > folder.free_bytes():
            raise BlockdraftError(
                f"saving this drafter takes {needed / 1e9:.2g} GB in {folder.path}; "
                "free some space, or choose another --out"
            )
        rate = trial.anchors_per_second(target, config, recipe, session.threads, processes.size)
        rate, spent = processes.agree((rate, time.monotonic() - session.started))
        share = planning.answer_share(recipe, speeds.answer_tokens, rate)
        plan = planning.Plan(
            *(config, recipe, len(self._prompts), speeds.answer_tokens, rate),
            seconds=max(0, self._working - spent),
            answer_share=record.setdefault("answer_share", share),
            overhead=spent + self._measuring,
        )
        if is_new and not self._init and not session.endpoint:
            plan.refuse_if_hopeless()
        rival = model.drafting.usual_draft_model
        plan.announce(from_scratch=is_new and not self._init, rival=rival)
        return plan

    def _trainer(
        self, corpus: Corpus, examples: Sequence[Example], ranked: Ints, pool: ThreadPoolExecutor
    ) -> Trainer:
        recipe, target, config = self.recipe, self._model.target, self._plan.config
        trained = ranked[: recipe.trained_vocabulary or None]
        student = student_class(config)(config, target, trained, recipe)
        if not self._folder.state.exists():
            samples = [corpus.load(x.number) for x in examples[:_STARTING_EXAMPLES]]
            student.fit_feature_scale(samples)
            if self._init:
                student.load_weights(self._init.tensors)
            else:
                initialise(student, samples)
        trainer = Trainer(student.to(device_of(target)), corpus, examples, pool, self._processes)
        if self._folder.state.exists():
            trainer.load(self._folder.state)
        return trainer

    def _fit(
        self,
        trainer: Trainer,
        drafter: SavedDrafter,
        started: float,
        seconds: float,
        progress: Progress,
    ) -> None:
        folder, steps, leads = self._folder, self.recipe.steps, self._processes.leads
        metrics = Metrics(folder.metrics, trainer.step, self._session.tensorboard and leads)
        interval = min(max(seconds / _SAVES_PER_RUN, _SAVE_INTERVALS[0]), _SAVE_INTERVALS[1])
        task = progress.add_task("Training", total=1, status="")

        def done() -> float:
            trainer.seconds = time.monotonic() - started
            if steps:
                return trainer.step / steps
            return self._processes.agree(trainer.seconds / max(seconds, 1)) if trainer.step else 0

        def save(*, is_last: bool = False) -> None:
            if leads:
                trainer.save(folder.state)
                drafter.save(drafter.validate(metrics), is_last=is_last)
                metrics.save()

        if self._init and leads and not trainer.step:
            start = drafter.validate(metrics)
            folder.update(starting_tau=start and start.tau)
        saved, first_step = time.monotonic(), trainer.step
        while (share := done()) < 1:
            with finishing_first(save):
                loss = trainer.train_step(share)
            progress.update(task, completed=share, status=f"loss {loss:.2f}")
            metrics.add_loss(trainer.step, loss)
            if time.monotonic() - saved > interval:
                save()
                saved = time.monotonic()
        progress.update(task, completed=1)
        if trainer.step > first_step or not drafter.is_finished:
            save(is_last=True)
        if trainer.skipped:
            logger.warning("skipped %d steps whose gradients were not finite", trainer.skipped)

    def _held_out(self, corpus: Corpus) -> list[Example]:
        recipe = self.recipe
        held = [x for x in corpus.outlines if recipe.is_held_out(x.number)]
        held = [x for x in held if not is_loop(x.tokens[x.prompt_length :].tolist())]
        return [x for x in held if recipe.sampling(x.number).greedy][:_VALIDATION_EXAMPLES]

    def _side(self, corpus: Corpus, ranked: Ints) -> dict[str, Any]:
        """What the side file says that does not change from step to step."""
        identity, recipe = self._model.target.identity, self.recipe
        side: dict[str, Any] = {
            "target": {
                **identity.record(),
                "template": self._model.tokenizer.template_digest,
            },
            "trained_as": self._plan.config.interpretation(),
            "training": {
                "prompts": [prompts.name for prompts in self._sets],
                "init": self._init and Path(self._init.name).name,
                "answer_tokens": corpus.answer_tokens,
                "answering_minutes": round(self._folder.record["answering_seconds"] / 60, 1),
                "recipe": {
                    name: value
                    for name, value in asdict(recipe).items()
                    if not (self._init and name in DESIGN_SETTINGS)
                },
            },
        }
        if recipe.thinking in ("on", "off"):
            side["target"]["thinking"] = recipe.thinking == "on"
        if 0 < recipe.vocabulary < identity.vocab_size:
            side["draft_vocabulary"] = ranked[: recipe.vocabulary].tolist()
        return side
