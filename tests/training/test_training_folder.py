"""A run's folder loses nothing, and belongs to one run."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import filelock
import pytest
import tiny

from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.training import planning
from blockdraft.training.data import gathering
from blockdraft.training.data.corpus import Corpus
from blockdraft.training.optim.trainer import Trainer, Validation

# Dies in the middle of its second write of a file whose name holds argv[1].
KILLED = """
import os, sys
from blockdraft.formats import safetensors as tensors
from blockdraft.cli import run
from blockdraft.training import run as training

write, wanted, seen = tensors.serialize_file, sys.argv[1], []

def dying(specs, path, **options):
    seen.extend([path] * (wanted in f"{path.parent.name}/{path.name}"))
    if len(seen) == 2:
        path.with_name(".tmpAb12Cd").write_text("half")
        os._exit(9)
    write(specs, path, **options)

tensors.serialize_file, training._SAVE_INTERVALS = dying, (0, 0)
run(sys.argv[2:])
"""


def weights_of(path):
    return (path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_interrupted_run_resumes_to_the_same_weights(train, precision, monkeypatch, tmp_path):
    train = partial(train, precision=precision)
    train("whole", "--threads", 1, steps=30)
    step, add = Trainer.train_step, Corpus.add

    def full_disk(corpus, examples):
        if len(corpus):
            raise OSError(28, "No space left on device")
        add(corpus, examples)

    def interrupt(trainer, progress):
        if trainer.step == 3:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "add", full_disk)
        assert train("broken", steps=30)[0] == 1
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", interrupt)
        assert train("broken", steps=30)[0] == 130
    assert DrafterCheckpoint(tmp_path / "broken").side.section("training")["steps"] == 4
    monkeypatch.undo()
    assert train("broken", "--threads", 2, steps=30)[0] == 0
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "whole")


@pytest.mark.parametrize("file", ["answers/", "state.safetensors", "model.safetensors"])
def test_a_killed_run_continues_and_leaves_no_litter(train, file, tmp_path):
    command = [sys.executable, "-c", KILLED, file, *map(str, train.arguments("killed"))]
    assert subprocess.run(command, check=False).returncode == 9
    for name in ("killed", "whole"):
        assert train(name)[0] == 0
    assert weights_of(tmp_path / "killed") == weights_of(tmp_path / "whole")
    assert [path.name for path in (tmp_path / "killed").rglob(".*") if path.name != ".lock"] == []


def test_a_disk_that_fills_in_training_keeps_the_last_save(train, monkeypatch, tmp_path):
    def full_disk(specs, path, **options):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    train("run")
    before = {path: path.read_bytes() for path in tmp_path.glob("run/*.safetensors")}
    with monkeypatch.context() as patch:
        patch.setattr("blockdraft.formats.safetensors.serialize_file", full_disk)
        status, _, notes = train("run", steps=9)
    assert status == 1 and "No space" in notes
    assert {path: path.read_bytes() for path in tmp_path.glob("run/*.safetensors")} == before
    assert train("run", steps=9)[0] == 0


def test_features_leave_room_to_save_the_run(train, monkeypatch, tmp_path):
    train("ample")
    needed = planning.saving_bytes(DrafterCheckpoint(tmp_path / "ample").config)
    assert needed > 2 * sum(path.stat().st_size for path in tmp_path.glob("ample/*.safetensors"))

    monkeypatch.setattr(gathering, "_DISK_MARGIN", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    assert "saving this drafter takes" in train("tight")[2]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    assert train("tight")[0] == 0 and Corpus(tmp_path / "tight/answers").nbytes < 2e4


def test_more_minutes_extend_a_finished_run(train, monkeypatch, tmp_path):
    monkeypatch.setattr(planning.Plan, "refuse_if_hopeless", lambda plan: None)
    monkeypatch.setattr("time.monotonic", itertools.count(step=0.05).__next__)
    steps = []
    for minutes in (0.01, 0.01, 0.3):
        assert train("run", "--minutes", minutes, steps=0)[0] == 0
        steps.append(json.loads((tmp_path / "run/run.json").read_text())["finished_at"])
    assert 0 < steps[0] == steps[1] < steps[2]


def test_a_continued_run_says_when_its_steps_overrule_the_clock(train, tmp_path, cli):
    train("run")
    arguments = [x for x in train.arguments("run", "--minutes=9") if "--set" not in str(x)]
    assert "training goes by steps=6, not by --minutes" in cli(*arguments)[2]


def test_features_past_the_cap_are_computed_to_the_same_weights(train, tmp_path):
    train("cached")
    status, _, notes = train("capped", cache_gb=5e-5)
    assert status == 0 and "cache_gb" in notes
    assert 2e4 < Corpus(tmp_path / "capped/answers").nbytes < 7e4
    assert Corpus(tmp_path / "cached/answers").nbytes > 1.2e5
    assert weights_of(tmp_path / "capped") == weights_of(tmp_path / "cached")


def test_a_folder_in_other_use_is_refused(train, tmp_path):
    train("run")
    before = weights_of(tmp_path / "run")
    assert "differs in its block_size" in train("run", block_size=7)[2]
    assert "holds other files" in train(".")[2]
    with filelock.FileLock(tmp_path / "run/.lock"):
        assert "another process" in train("run")[2]
    assert weights_of(tmp_path / "run") == before


def test_a_fine_tune_of_the_last_layer_is_another_run(train, tmp_path):
    made = tiny.model()
    made.model.layers[-1].self_attn.v_proj.weight.data += 0.01
    train("run")
    assert "its model's last layer" in train("run", model=tiny.save(made, tmp_path / "tuned"))[2]


def test_a_run_continues_with_a_respelt_path(train, drafter_folder):
    train("run", "--init", f"{drafter_folder}/")
    assert train("run", "--init", drafter_folder, steps=7)[0] == 0


def files_in(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


@pytest.mark.parametrize("lost", ["state.safetensors", "answers"])
def test_a_run_that_lost_its_state_or_answers_keeps_its_drafter(train, lost, tmp_path):
    train("run")
    (tmp_path / "run" / lost).rename(tmp_path / "elsewhere")
    before = files_in(tmp_path)
    status, _, notes = train("run")
    assert status == 1 and f"without its {lost}" in notes and files_in(tmp_path) == before
    assert train("next", "--init", tmp_path / "run")[0] == 0


@pytest.mark.parametrize("record", ['{"tool": "other"}', '{"format_version": 1}', "[]", "{"])
def test_another_tools_folder_is_refused_untouched(train, record, tmp_path):
    (tmp_path / "theirs").mkdir()
    for name, text in {"run.json": record, ".data.partial": "a", ".tmpnotes1": "b"}.items():
        (tmp_path / "theirs" / name).write_text(text)
    before = files_in(tmp_path)
    assert train("theirs")[0] == 1 and files_in(tmp_path) == before


def test_no_refusal_touches_anything(train, cli, folder, drafter_folder, tmp_path):
    train("run")
    (tmp_path / "run/.lock").unlink(missing_ok=True)
    (tmp_path / "run/.run.json.partial").write_text("half")
    scaled = tiny.drafter_config(own={"output_multiplier": 2})
    scaled = tiny.save_random_drafter(tmp_path / "scaled", scaled)
    before = files_in(tmp_path)
    for status, *_ in [
        train("run", seed=1),
        train("new/run", "--init", drafter_folder, layers=3),
        train("new/run", "--init", scaled),
        train("new/run", "--minutes", 1e-4, steps=0),
        train("new/run", thinking="sometimes"),
        cli("export", scaled, "--model", folder, "--format=speculators", "--out", tmp_path / "a/b"),
    ]:
        assert status == 1
    assert files_in(tmp_path) == before


def test_a_users_own_files_in_a_run_stay(train, tmp_path):
    train("run")
    theirs = {".data.partial": "a", ".tmpnotes1": "b", "README.md": "My own words"}
    for name, text in theirs.items():
        (tmp_path / "run" / name).write_text(text)
    assert train("run", steps=7)[0] == train("run", steps=8)[0] == 0
    theirs["README.1.md"] = theirs.pop("README.md")
    assert {name: (tmp_path / "run" / name).read_text() for name in theirs} == theirs
    assert not (tmp_path / "run/README.2.md").exists()


def test_extending_a_run_never_leaves_a_worse_drafter(train, monkeypatch, tmp_path):
    def scoring(saved, trained):
        def validate(trainer, examples, weights=None):
            return Validation(saved if weights else trained, [0.5])

        monkeypatch.setattr(Trainer, "validate", validate)

    scoring(None, 1.5)
    train("run")
    before = weights_of(tmp_path / "run")
    scoring(1.5, 1.4)
    assert "keeping the earlier drafter" in train("run", steps=9)[2]
    assert weights_of(tmp_path / "run") == before
    assert "| 6 steps" in (tmp_path / "run/README.md").read_text()
    scoring(1.5, 1.6)
    train("run", steps=12)
    assert weights_of(tmp_path / "run") != before


def test_a_fault_in_training_shows_before_any_answering(train, monkeypatch, tmp_path):
    def missing(matrices):
        raise NotImplementedError("no solver on this device")

    monkeypatch.setattr("torch.linalg.eigh", missing)
    with pytest.raises(NotImplementedError):
        train("run")
    assert not (tmp_path / "run").exists()
