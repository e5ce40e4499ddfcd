"""The paper's ablations and its rival, at equal data and training time, each on one core.

    blockdraft train MODEL --out RUN --prompts FILE --arch dflash2 --set answers=1600 --set steps=1
    python -m benchmarks.paper.claims RUN --out RESULTS --minutes 20 --repeat base three-taps

Finished variants stay in RESULTS, so the same command continues. Another RUN needs a new RESULTS.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

from benchmarks.paper.ablations import InputFusion, NoFeatures, equal_weights, fixed_anchors
from benchmarks.paper.eagle import EagleStudent
from benchmarks.paper.experiment import Experiment
from benchmarks.paper.replay import HELD_OUT_EVERY
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.files import read_json, write_json
from blockdraft.system import default_threads
from blockdraft.training.hardware import workers
from blockdraft.training.recipe import Recipe

# A window as long as the model's context is the paper's full attention.
BASE = {"arch": "dflash", "layers": 1, "block_size": 5, "loss": "decay", "window": 8192}
BLOCKS = (5, 8)
FAR, LONG = 600, 900  # No short example reaches the first position; long ones reach the second.
ADAPTING_SHARE = 0.1


@dataclass
class Variant:
    settings: dict = field(default_factory=dict)
    kind: type | None = None
    patch: object = nullcontext
    other_blocks: bool = False
    long_context: bool = False


VARIANTS = {
    "base": Variant(other_blocks=True, long_context=True),
    "two-layers": Variant({"layers": 2}),
    "two-layers-input-fusion": Variant({"layers": 2}, InputFusion),
    "two-layers-no-features": Variant({"layers": 2, "taps": 1}, NoFeatures),
    # Fewer anchors in a piece, so more pieces in a step.
    "fixed-anchors": Variant({"batch": 12}, patch=partial(fixed_anchors, BASE["block_size"])),
    "no-decay": Variant(patch=equal_weights),
    "three-taps": Variant({"taps": 3}),
    "block-8": Variant({"block_size": 8}, other_blocks=True),
    "dflash2": Variant({"arch": "dflash2"}),
    "dspark": Variant({"arch": "dspark"}),
    "relay": Variant({"arch": "relay", "taps": 4}),
    "narrow-relay": Variant({"arch": "relay", "taps": 4, "width": 288, "learning_rate": 0.0027}),
    "eagle3": Variant({"taps": 3}, EagleStudent),
}


def measure(options, job):
    seed, name = job
    folder, variant = options.out / f"{name}.{seed}", VARIANTS[name]
    if (path := folder / "figures.json").exists():
        return read_json(path)
    changes = dict(change.split("=") for change in options.set)
    recipe = Recipe().updated(BASE | changes | variant.settings | {"seed": seed})
    model = Model.load(options.model, Placement("native", threads=1))
    with workers(1, 1) as pool, variant.patch():
        experiment = Experiment(
            options.run, model, recipe, pool, variant.kind, options.held_out_every
        )
        short = [x for x in experiment.examples if len(x.tokens) < FAR]
        figures = {"anchors": experiment.train(short, options.minutes)}
        figures["tau"] = experiment.tau(experiment.scored)
        experiment.save(folder)
        if variant.other_blocks:
            figures |= in_other_blocks(experiment)
        if variant.long_context:
            figures |= in_long_context(experiment, ADAPTING_SHARE * options.minutes)
    write_json(path, figures)
    return figures


def in_other_blocks(experiment):
    student, figures = experiment.student, {}
    trained = student.config
    for size in set(BLOCKS) - {trained.block_size}:
        student.config = replace(trained, block_size=size)
        figures[f"tau in blocks of {size}"] = experiment.tau(experiment.scored)
    student.config = trained
    return figures


def in_long_context(experiment, minutes):
    long = [x for x in experiment.examples if len(x.tokens) >= LONG]
    scored, rest = long[: len(long) // 3], long[len(long) // 3 :]
    student, figures = experiment.student, {"far tau": experiment.tau(scored, FAR)}
    with mock.patch.object(student, "windows", [Recipe.window] * len(student.windows)):
        figures["far tau, in a window"] = experiment.tau(scored, FAR)
    student.recipe = replace(student.recipe, learning_rate=student.recipe.learning_rate / 4)
    experiment.train(rest, minutes)
    return figures | {"far tau, adapted": experiment.tau(scored, FAR)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "--repeat", nargs="+", choices=VARIANTS, default=[], help="variants to give a second seed"
    )
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--held-out-every", type=int, default=HELD_OUT_EVERY)
    parser.add_argument("--processes", type=int, default=default_threads())
    parser.add_argument(
        "--set", nargs="+", metavar="NAME=VALUE", default=[], help="for all variants"
    )
    options = parser.parse_args()
    options.out /= f"{options.minutes:g}-minutes"
    jobs = [(0, name) for name in options.only] + [
        (1, name) for name in dict.fromkeys(options.repeat)
    ]
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        for job, figures in zip(jobs, pool.map(partial(measure, options), jobs), strict=True):
            listed = ", ".join(f"{key} {round(value, 3):,}" for key, value in figures.items())
            print(f"{job[1]}, seed {job[0]}: {listed}", flush=True)


if __name__ == "__main__":
    main()
