"""Drafter designs at equal data and training time, each on one core.

    python -m benchmarks.paper.designs RUN_FOLDER --minutes 3 "" layers=2 block_size=5,loss=decay

A design is a list of changes to the recipe. It learns the answers in the run's folder, and is
scored on the held-out ones that are greedy.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.paper.experiment import Experiment
from benchmarks.paper.replay import replayed_tau
from benchmarks.replaying import FreeRows
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.system import default_threads
from blockdraft.training.hardware import workers
from blockdraft.training.recipe import Recipe

BASE = {"layers": 1, "block_size": 5}


def measure(options, design):
    changes = dict(change.split("=") for change in design.split(",") if change)
    recipe = Recipe().updated(BASE | changes)
    model = Model.load(options.model, Placement("native", threads=1))
    with workers(1, 1) as pool, tempfile.TemporaryDirectory() as folder:
        experiment = Experiment(options.run, model, recipe, pool)
        anchors = experiment.train(experiment.examples, options.minutes)
        chain = experiment.tau(experiment.scored)
        experiment.save(Path(folder))
        drafter = model.drafting.drafter(DrafterCheckpoint(folder))
    alone, both = (
        replayed_tau(
            FreeRows([BlockSource(drafter)], options.rows, lookup),
            (experiment.corpus.load(x.number) for x in experiment.scored),
            recipe,
            model.target.identity.hidden_size,
        )
        for lookup in (False, True)
    )
    return f"| {design or 'base'} | {anchors:,} | {chain:.2f} | {alone:.2f} | {both:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("designs", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--rows", type=int, default=6, help="in a tree")
    options = parser.parse_args()
    print("| Design | Anchors seen | Chain | Tree | Tree with lookup |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(default_threads(), get_context("spawn")) as pool:
        for row in pool.map(partial(measure, options), options.designs):
            print(row, flush=True)


if __name__ == "__main__":
    main()
