"""An export tells nothing of single prompts, or of the machine that it was made on."""

import shutil

import numpy as np
import pytest
import tiny

from blockdraft.drafters import catalog
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.public_vocabulary import public_vocabulary
from blockdraft.drafters.registry import register
from blockdraft.training.data.corpus import NO_FEATURES, Corpus, Example
from blockdraft.training.data.vocabulary import rank_tokens

IN_PROMPTS, IN_FEW, FOR_ONE_PROMPT, IN_MANY, IN_ALL = range(200, 205)
PUBLIC = (IN_ALL, IN_MANY, *range(38))


@pytest.fixture
def run(folder, tmp_path):
    def example(number):
        prompt = [IN_PROMPTS, 100 + min(number, 12)]  # The later ones repeat a prompt.
        answer = [IN_ALL, IN_MANY if number < 10 else FOR_ONE_PROMPT, *[IN_FEW] * 9 * (number < 9)]
        return Example(number, len(prompt), np.array(prompt + answer), NO_FEATURES)

    examples, corpus = [*map(example, range(30))], Corpus(tmp_path / "run/answers")
    corpus.add(examples[:7])
    corpus.add(examples[7:])
    ranking = rank_tokens(examples, tiny.VOCAB)[: len(PUBLIC)].tolist()
    assert {IN_PROMPTS, IN_FEW, FOR_ONE_PROMPT} < {*ranking}
    side = {"target": {"name": str(folder)}, "draft_vocabulary": ranking}
    return tiny.save_random_drafter(tmp_path / "run", tiny.drafter_config(), side)


@pytest.mark.parametrize("layout", ["blockdraft", "zlab", "speculators"])
def test_only_what_many_answers_held_is_listed(cli, run, folder, layout, tmp_path):
    status, _, notes = cli("export", run, "--format", layout, "--out", out := tmp_path / "out")
    assert status == 0 and DrafterCheckpoint(out).ranking == PUBLIC
    telling = [x.name for x in out.iterdir() if folder.parent.name.encode() in x.read_bytes()]
    # The speculators library loads the model that its config names.
    assert telling == ["config.json"] * (layout == "speculators")
    assert ("the model's path" in notes) == bool(telling)


def test_copies_without_the_answers_export_as_their_run(cli, run, tmp_path):
    copy = register(DrafterCheckpoint(run))
    assert DrafterCheckpoint(copy).ranking == DrafterCheckpoint(run).ranking
    for out in (tmp_path / "shared", tmp_path / "shared again"):
        assert cli("export", copy, "--format=blockdraft", "--out", out)[0] == 0
        assert DrafterCheckpoint(copy := out).ranking == PUBLIC


def test_nothing_is_listed_that_cannot_be_counted(cli, run, tmp_path):
    shutil.rmtree(run / "answers")
    assert "without its answers" in cli("export", run, "--out", tmp_path / "out")[2]
    assert DrafterCheckpoint(tmp_path / "out").ranking == tuple(range(len(PUBLIC)))


def test_a_bundled_drafter_keeps_its_vocabulary():
    drafter = DrafterCheckpoint(catalog._BUNDLED / "SmolLM2-135M-Instruct")
    assert public_vocabulary(drafter)["draft_vocabulary"] == [*drafter.ranking]
