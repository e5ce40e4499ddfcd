"""Fit the starting weights of the guess sources on a model's answers.

    python -m benchmarks.tuning.calibrate PROMPTS... --model MODEL [--temperature T]

The model needs a trained drafter. Its answers are replayed with each mix of lookup, that drafter
and a draft model, and each table of weights is fitted on all the mixes that start from it.
"""

import argparse
from collections import defaultdict
from itertools import combinations
from unittest import mock

import numpy as np
import torch

from benchmarks.replaying import FreeRows, Replay, replay
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.api.options import Options
from blockdraft.engine.propose.calibration import Rating
from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.suites import load_suites, request_of
from blockdraft.evaluation.doctor.probes import Probes

ROWS, TOKENS = 6, 144
PULL = 5.0  # Towards the present weights, so that rare evidence does not run wild.


def observed(proposer, recordings):
    """Each rating on an accepted path, with the token that came. The weights stay as they are."""
    seen = []
    with mock.patch.object(Rating, "learn", lambda *pair: seen.append(pair)):
        tau = replay(proposer, recordings)
    print(f"{' + '.join(source.name for source in proposer.sources[1:])}: τ {tau:.3f}")
    return seen


def fit(observations):
    """The most likely weights, by source, greediness and the number of models of a mix."""
    columns, start, cells, tables = {}, [], [], {}
    width = 1 + max(len(rating.guesses) for rating, _ in observations)  # 0 is "none of them".
    absent, labels = np.ones((len(observations), width), bool), np.zeros(len(observations), int)
    for row, ((mix, guesses, evidence), token) in enumerate(observations):
        absent[row, : 1 + len(guesses)] = False
        labels[row] = next((n for n, x in enumerate(guesses, 1) if x.token == token), 0)
        models = sum(source.is_model for source in mix.sources)
        for source, by_guess in zip(mix.sources, evidence, strict=True):
            prior = source.prior(greedy=mix.greedy, models=models)
            table = tables.setdefault(id(prior), (source.name, mix.greedy, models))
            for place, own in enumerate(by_guess, 1):
                for name, value in own.items():
                    if (column := columns.setdefault((table, name), len(columns))) == len(start):
                        start.append(prior.get(name, 0.0))
                    cells.append((row * width + place, column, value))
    places, indices, values = map(torch.tensor, zip(*cells, strict=True))
    weights = (start := torch.tensor(start)).clone().requires_grad_()

    def objective():
        weights.grad = None
        scores = torch.zeros(absent.size).index_add(0, places, values * weights[indices])
        scores = scores.view(absent.shape).masked_fill(torch.from_numpy(absent), -torch.inf)
        loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels), reduction="sum")
        (loss := loss + PULL * (weights - start).square().sum()).backward()
        return loss

    torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe").step(objective)
    fitted = defaultdict(dict)
    for (table, name), weight in zip(columns, weights.tolist(), strict=True):
        fitted[table][name] = round(weight, 1)
    return fitted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", default=DEFAULT_MODEL)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--limit", type=int, default=8, help="prompts from each file")
    options = parser.parse_args()
    model = Model.load(options.model, Placement("native"))
    block = model.drafting.block_source(model.find_drafter("auto"))
    models = block, model.drafting.draft_model(options.draft_model)
    asked = Options(max_tokens=TOKENS, temperature=options.temperature, seed=0, thinking=False)
    suites = load_suites(options.files, (), options.limit)
    requests = [request_of(model, x, asked) for suite in suites for x in suite.conversations]
    probes = Probes.write(model, requests, block.taps, seconds=np.inf)

    def recordings():
        for x in probes.items:
            features = np.concatenate(x.prompt + x.features)
            target = Replay(x.context + x.answer, features, probes.hidden_size)
            yield target, Request(x.context, len(x.answer), requests[0].sampling)

    mixes = [mix for count in range(3) for mix in combinations(models, count)]
    observations = [x for mix in mixes for x in observed(FreeRows(mix, ROWS), recordings())]
    for table, weights in fit(observations).items():
        print(table, weights)


if __name__ == "__main__":
    main()
