"""Fit the starting weights in engine/propose/calibration.py on a training run's held-out answers.

python -m benchmarks.tuning.calibrate RUN_FOLDER
"""

import argparse
import pprint
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.paper.replay import FreeRows, held_out, replayed_tau
from blockdraft.api.loading import Model, Placement
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.propose import calibration
from blockdraft.training.data.corpus import Corpus
from blockdraft.training.recipe import Recipe


def fit(observations):
    """The most likely weights, pulled gently towards zero."""
    names = sorted({name for guesses, _ in observations for g in guesses for name in g.evidence})
    width = 1 + max(len(guesses) for guesses, _ in observations)  # Place 0 is "none of them".
    evidence = np.zeros((len(observations), width, len(names)))
    absent, labels = np.ones(evidence.shape[:2], bool), np.zeros(len(observations), int)
    for row, (guesses, token) in enumerate(observations):
        absent[row, : 1 + len(guesses)] = False
        for place, guess in enumerate(guesses, 1):
            evidence[row, place] = [guess.evidence.get(name, 0) for name in names]
            labels[row] += place * (guess.token == token)
    evidence, absent, labels = map(torch.from_numpy, (evidence, absent, labels))
    weights = torch.zeros(len(names), dtype=torch.float64, requires_grad=True)

    def objective():
        weights.grad = None
        scores = (evidence @ weights).masked_fill(absent, -torch.inf)
        loss = torch.nn.functional.cross_entropy(scores, labels, reduction="sum")
        (loss := loss + 0.1 * weights.square().sum()).backward()
        return loss

    torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe").step(objective)
    return {name: round(value, 1) for name, value in zip(names, weights.tolist(), strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    checkpoint, corpus = DrafterCheckpoint(run), Corpus(run / "answers")
    recipe = Recipe().updated(checkpoint.side.section("training")["recipe"])
    model = Model.load(checkpoint.side.section("target")["name"], Placement("native", threads=1))

    observed = defaultdict(list)
    calibration.Calibrator.learn = lambda self, *observation: observed[self.mode].append(
        observation
    )
    for drafter in (model.drafter(checkpoint), None):
        examples = (corpus.load(outline.number) for outline in held_out(corpus))
        tau = replayed_tau(
            FreeRows(drafter, 6), examples, recipe, model.target.identity.hidden_size
        )
        print(f"{'drafter and lookup' if drafter else 'lookup'}: tau {tau:.3f}")
    pprint.pp({mode: fit(each) for mode, each in sorted(observed.items())}, width=400)


if __name__ == "__main__":
    main()
