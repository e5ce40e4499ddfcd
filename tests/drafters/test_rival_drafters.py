"""The drafters in benchmarks/, whose figures mean nothing if they see the answer."""

import numpy as np
import pytest
import tiny
import torch

from benchmarks.paper.ablations import InputFusion, NoFeatures
from benchmarks.paper.eagle import EagleDrafter, EagleStudent
from blockdraft.arrays import to_bfloat16, to_float32
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.config import DrafterConfig
from blockdraft.formats.fields import Fields
from blockdraft.training.data.corpus import Example
from blockdraft.training.design import drafter_config
from blockdraft.training.recipe import Recipe

ANCHOR = 40
STARTS = torch.tensor([30, ANCHOR, 50])


def make(kind, target, layers):
    recipe = Recipe(arch="dflash", layers=layers, block_size=5, taps=2, window=20)
    config = drafter_config(recipe, target.identity, tiny.MASK)
    parsed = DrafterConfig.read(Fields(config, "a test"))
    student = kind(parsed, target, np.arange(tiny.VOCAB), recipe)
    text = tiny.tokens(60)
    _, features = tiny.feed(target, target.new_cache(0), text[:-1], parsed.taps)
    example = Example(0, 10, np.array(text), to_bfloat16(features))
    student.initialise([example])
    return student, config, example


def test_eagle_decodes_as_it_trains(target, tmp_path):
    student, config, example = make(EagleStudent, target, layers=1)
    trained = (student.states(example, STARTS)[0][1] @ student.head.T).detach().numpy()
    side = {"draft_vocabulary": list(range(tiny.VOCAB))}
    save_drafter(tmp_path, config, student.weights(torch.float32), side)
    drafter, text = EagleDrafter(tmp_path, target, int8=False), example.tokens.tolist()
    context = drafter.new_context()
    for start, end in ((0, 33), (33, ANCHOR)):
        drafter.extend(context, [to_float32(example.features[start:end])])
        (draft,) = drafter.draft([context], [text[: end + 1]])
    for index, expected in enumerate(trained):
        path = text[ANCHOR : ANCHOR + index + 1]
        tokens, logits = draft.candidates(path)
        assert np.ptp(logits - expected[tokens]) < 1e-3
        draft.candidates([path[0], index])  # Another branch overwrites the cache.


@pytest.mark.parametrize("kind", [InputFusion, NoFeatures])
def test_an_ablation_sees_only_the_past(kind, target):
    student, _, example = make(kind, target, layers=2)

    def states(token=None, feature=None):
        tokens, features = example.tokens.copy(), example.features.copy()
        tokens[token or len(tokens) :] = 0
        features[feature or len(features) :] = 0
        return student.states(example._replace(tokens=tokens, features=features), STARTS)[0][1]

    assert torch.equal(states(ANCHOR + 1, ANCHOR), states())
    assert not torch.equal(states(token=ANCHOR), states())
    assert torch.equal(states(feature=ANCHOR - 1), states()) == (kind is NoFeatures)
