"""`blockdraft train`: answer, train, measure, and leave a usable drafter at every stage."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import Progress

from blockdraft.api.loading import Model
from blockdraft.drafters.checkpoint import DrafterCheckpoint, save_drafter
from blockdraft.drafters.config import DrafterConfig
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request
from blockdraft.errors import BlockdraftError
from blockdraft.evaluation.bench.comparison import BASELINE, Comparison, score
from blockdraft.evaluation.bench.modes import local
from blockdraft.formats.fields import Fields
from blockdraft.text.loops import is_loop
from blockdraft.text.prompts.reader import PromptSet
from blockdraft.training import planning
from blockdraft.training.data.corpus import Corpus, Example
from blockdraft.training.data.gathering import Gatherer
from blockdraft.training.data.vocabulary import choose_mask_token, rank_tokens
from blockdraft.training.hardware import workers
from blockdraft.training.interrupts import finishing_first
from blockdraft.training.model.initial import initialise
from blockdraft.training.model.relay import student_class
from blockdraft.training.model.student import check_trainable
from blockdraft.training.optim.trainer import Trainer, saved_seconds
from blockdraft.training.output.card import draw_curve, write_card
from blockdraft.training.output.folder import RunFolder
from blockdraft.training.output.metrics import Metrics
from blockdraft.training.recipe import DESIGN_SETTINGS

if TYPE_CHECKING:
    from blockdraft.evaluation.endpoint import Endpoint

logger = logging.getLogger(__name__)

_MEASURING_SHARE, _LONGEST_MEASURING = 0.06, 40.0
_MEASURED_TOKENS = 96
_SAVES_PER_RUN, _SAVE_INTERVALS = 8, (45.0, 600.0)  # Each save is validated, too.
_VALIDATION_EXAMPLES = 48
_STARTING_EXAMPLES = 16


@dataclass(frozen=True)
class Session:
    """What may change from one command to the next without making it another run."""

    minutes: float  # For the whole run, earlier commands included.
    threads: int
    started: float  # On the monotonic clock.
    endpoint: "Endpoint | None" = None
    tensorboard: bool = False


class Run:
    def __init__(
        self,
        model: Model,
        folder: RunFolder,
        sets: Sequence[PromptSet],
        settings: Mapping[str, object],
        init: DrafterCheckpoint | None,
        session: Session,
    ) -> None:
        """`folder` must be locked."""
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
        }
        self.recipe = folder.open(inputs, settings)
        if self.recipe.batch < self._processes.size:
            raise BlockdraftError(f"each process needs a piece; --set batch={self._processes.size}")
        self._measuring = min(_MEASURING_SHARE * 60 * session.minutes, _LONGEST_MEASURING)
        self._plan(60 * session.minutes - self._measuring)
        self._side: dict[str, Any] = {}

    def train(self, progress: Progress) -> None:
        folder, recipe, session = self._folder, self.recipe, self._session
        spent = time.monotonic() - session.started
        corpus = Gatherer(
            self._model, self._prompts, recipe, self._config, folder, session.endpoint
        ).gather(self._answering, progress)
        if not self._held_out(corpus):
            logger.warning("too few answers to hold any out, so nothing will be measured")
        with workers(session.threads, -(-recipe.batch // self._processes.size)) as pool:
            started = time.monotonic() - saved_seconds(folder.state) - spent
            trainer = self._trainer(corpus, pool)
            # Training also gets the time of prompts that ran out early.
            seconds = self._working - min(self._answering, folder.record["answering_seconds"])
            self._fit(trainer, corpus, started, seconds, progress)
        if self._processes.leads:
            self._measure(corpus)
            draw_curve(folder.metrics, folder.path / "curve.png")
            save_drafter(folder.path, self._config_file, trainer.student.weights(), self._side)
            write_card(folder.path, self._config_file, self._side)

    def _plan(self, seconds: float) -> None:
        """A continued run keeps the design and the split that it began with."""
        model, recipe, record = self._model, self.recipe, self._folder.record
        with workers(1, 1):
            measured = planning.Speeds.measure(
                model.target, recipe.precision, self._session.threads, self._processes.size
            )
        speeds = self._processes.agree(measured)
        mask = choose_mask_token(
            model.tokenizer.added_tokens, model.eos_tokens, model.target.vocab_size
        )
        self._config_file: dict[str, Any] = (
            record.get("config")
            or (self._init and self._init.fields.values)
            or planning.design(model.target, mask, recipe, speeds, seconds)
        )
        self._config = DrafterConfig.read(Fields(self._config_file, "the drafter's settings"))
        if (needed := planning.saving_bytes(self._config)) > self._folder.free_bytes():
            raise BlockdraftError(
                f"saving this drafter takes {needed / 1e9:.2g} GB in {self._folder.path}; "
                "free some space, or choose another --out"
            )
        share = record.get("answer_share") or planning.answer_share(self._config, recipe, speeds)
        self._folder.update(config=self._config_file, answer_share=share)
        self._working, self._answering = seconds, share * seconds
        planning.announce(
            self._config, recipe, speeds, len(self._prompts), self._answering, seconds
        )

    def _trainer(self, corpus: Corpus, pool: ThreadPoolExecutor) -> Trainer:
        recipe, target, init = self.recipe, self._model.target, self._init
        examples = [x for x in corpus.outlines if not recipe.is_held_out(x.number)]
        ranked = rank_tokens(examples, target.vocab_size, init.ranking if init else ())
        if 0 < recipe.vocabulary < target.vocab_size:
            self._side["draft_vocabulary"] = ranked[: recipe.vocabulary].tolist()

        trained = ranked[: recipe.trained_vocabulary or None]
        student = student_class(self._config)(self._config, target, trained, recipe)
        if not self._folder.state.exists():
            samples = [corpus.load(x.number) for x in examples[:_STARTING_EXAMPLES]]
            student.fit_feature_scale(samples)
            if init:
                student.load_weights(init.tensors)
            else:
                initialise(student, samples)
        student.to(planning.device_of(target))
        trainer = Trainer(student, corpus, examples, pool, self._processes)
        if self._folder.state.exists():
            trainer.load(self._folder.state)
        return trainer

    def _fit(
        self, trainer: Trainer, corpus: Corpus, started: float, seconds: float, progress: Progress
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

        def validate() -> None:
            self._describe(trainer, corpus)
            if validation := self._side.get("validation"):
                metrics.add(trainer.step, seconds=round(trainer.seconds), **validation)
                logger.info(
                    "step %d: held-out tau %s, by position %s", trainer.step, *validation.values()
                )

        def save() -> None:
            if leads:
                trainer.save(folder.state)
                validate()
                save_drafter(folder.path, self._config_file, trainer.student.weights(), self._side)
                metrics.save()

        if self._init and leads and not trainer.step:
            validate()  # What the warm start has to beat.
        saved = time.monotonic()
        while (share := done()) < 1:
            with finishing_first(save):
                loss = trainer.train_step(share)
            progress.update(task, completed=share, status=f"loss {loss:.2f}")
            metrics.add_loss(trainer.step, loss)
            if time.monotonic() - saved > interval:
                save()
                saved = time.monotonic()
        progress.update(task, completed=1)
        save()
        if trainer.skipped:
            logger.warning("skipped %d steps whose gradients were not finite", trainer.skipped)

    def _held_out(self, corpus: Corpus) -> list[Example]:
        recipe = self.recipe
        held = [x for x in corpus.outlines if recipe.is_held_out(x.number)]
        held = [x for x in held if not is_loop(x.tokens[x.prompt_length :].tolist())]
        return [x for x in held if recipe.sampling(x.number).greedy][:_VALIDATION_EXAMPLES]

    def _describe(self, trainer: Trainer, corpus: Corpus) -> None:
        identity = self._model.target.identity
        self._side["target"] = {
            "name": identity.name,
            "fingerprint": identity.fingerprint,
            "template": self._model.tokenizer.template_digest,
        }
        self._side["trained_as"] = self._config.interpretation()
        self._side["training"] = {
            "prompts": [prompts.name for prompts in self._sets],
            "init": self._init and Path(self._init.name).name,
            "answer_tokens": corpus.answer_tokens,
            "answering_minutes": round(self._folder.record["answering_seconds"] / 60, 1),
            "minutes": round(trainer.seconds / 60, 1),
            "steps": trainer.step,
            "anchors": trainer.anchors,
            "recipe": {
                name: value
                for name, value in asdict(self.recipe).items()
                if not (self._init and name in DESIGN_SETTINGS)
            },
        }
        if held_out := self._held_out(corpus):
            tau, acceptance = trainer.validate(held_out)
            shares = [round(share, 3) for share in acceptance]
            self._side["validation"] = {"tau": round(tau, 3), "acceptance": shares}

    def _measure(self, corpus: Corpus) -> None:
        model, deadline = self._model, time.monotonic() + self._measuring / 2
        requests = (
            Request(
                x.tokens[: x.prompt_length].tolist(), _MEASURED_TOKENS, eos_tokens=model.eos_tokens
            )
            for x in takewhile(lambda _: time.monotonic() < deadline, self._held_out(corpus))
        )
        proposers = {BASELINE: Proposer(), "default": model.proposer(self._folder.path)}
        comparison = Comparison({name: local(model, x) for name, x in proposers.items()})
        trials = [trial for request in requests for trial in comparison.run([request])]
        if trials and (speedup := score([trials], "default").speedup):
            self._side["speedup"] = round(speedup, 2)
            logger.info("speed-up on %d held-out prompts: %.2f×", len(trials), speedup)
