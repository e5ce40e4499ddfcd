"""Drafters and run folders of format 1 open, decode and continue.

Commit 680997a wrote released/ with the command in `continued`, at steps=4. Its logits.json holds
that release's top draft logits, then and after continuing to steps=8.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

from blockdraft import LLM
from blockdraft.api.loading import Model, Placement
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.training.data.corpus import Corpus

pytestmark = pytest.mark.parametrize("arch", ["dflash", "dflash2"])
TEXT = list(range(40, 60))


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "released", tmp_path / "released"))


def continued(cli, arch, *settings):
    arguments = ["model", "--out", arch, "--prompts", "prompts.txt", "--threads=1"]
    status, _, notes = cli("train", *arguments, *(f"--set={x}" for x in settings))
    assert status == 0, notes
    return notes


def assert_drafts_as_released(arch, stage, backend="native", atol=1e-4):
    model = Model.load("model", Placement(backend, "cpu", 1))
    drafter = model.drafting.drafter(DrafterCheckpoint(arch).as_in_paper())
    context = drafter.new_context()
    _, features = tiny.feed(model.target, model.target.new_cache(0), TEXT[:-1], drafter.taps)
    drafter.extend(context, [features])
    (draft,) = drafter.draft([context], [TEXT])
    for index, expected in enumerate(json.loads(Path("logits.json").read_text())[arch][stage]):
        found = dict(zip(*draft.candidates(TEXT[-1:] + TEXT[:index]), strict=True))
        np.testing.assert_allclose(
            [found[int(x)] for x in expected], [*expected.values()], atol=atol
        )


def test_a_drafter_gives_its_logits_and_the_plain_text(arch, caplog):
    assert_drafts_as_released(arch, "saved")
    texts = [LLM("model", x, threads=1).generate("Hi", max_tokens=20).text for x in (arch, "none")]
    assert texts[0] == texts[1] and "trained with" not in caplog.text


def test_a_finished_run_is_left_as_it_is(cli, arch):
    before = {name: Path(arch, name).read_bytes() for name in ("model.safetensors", "README.md")}
    assert "already finished" in continued(cli, arch)
    assert {name: Path(arch, name).read_bytes() for name in before} == before


def test_a_run_continues_as_that_release_would_have(cli, arch):
    before = DrafterCheckpoint(arch).config
    continued(cli, arch, "steps=8")
    assert DrafterCheckpoint(arch).config == before
    assert_drafts_as_released(arch, "continued", atol=0.01)
    with pytest.raises(AssertionError):
        assert_drafts_as_released(arch, "saved", atol=0.01)


def test_a_run_takes_new_answers_and_prompts_that_now_read_differently(cli, arch):
    Path("prompts.txt").write_text("".join(f"Question {n}, in context\n" for n in range(6)))
    assert "read differently" in continued(cli, arch, "steps=8", "answers=6")
    assert len(Corpus(Path(arch, "answers"))) == 6
    assert DrafterCheckpoint(arch).side.section("training")["steps"] == 8
