"""Planted faults, in a drafter that has learnt a few answers of a tiny model by heart."""

import json
import shutil

import numpy as np
import pytest
import tiny

from blockdraft.cli import run
from blockdraft.drafters.checkpoint import DrafterCheckpoint, save_drafter
from blockdraft.evaluation.doctor import examination as doctor


@pytest.fixture(scope="module")
def healthy(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("healthy")
    (root / "prompts.txt").write_text("Question 1\nAnother, longer one\n")
    settings = {"answers": 2, "answer_tokens": 48, "steps": 250, "batch": 1, "anchors": 64}
    settings |= {"learning_rate": 0.01, "label_temperature": 0, "taps": 2, "block_size": 5}
    settings |= {"thinking": "off"}
    arguments = [folder, "--out", root / "run", "--prompts", root / "prompts.txt", "--arch=dflash"]
    assert not run(
        ["train", *map(str, arguments), *(f"--set={k}={v}" for k, v in settings.items())]
    )
    tiny.edit_json(root / "run/blockdraft.json", validation={"tau": 4.5})
    return root


@pytest.fixture
def patient(healthy, tmp_path):
    return shutil.copytree(healthy / "run", tmp_path / "patient")


@pytest.fixture
def causes(cli, folder, healthy, monkeypatch):
    """Runs the doctor on a machine where a pass takes a second, whatever its rows."""
    monkeypatch.setattr(doctor, "_ANSWER_TOKENS", 48)
    monkeypatch.setattr(doctor, "pass_seconds", lambda _, rows, **__: dict.fromkeys(rows, 1))

    def command(drafter, *more, model=folder, prompts=healthy / "prompts.txt"):
        arguments = ["--model", model, "--drafter", drafter, "--prompts", prompts, "--threads", 1]
        status, out, _ = cli("doctor", *arguments, "--json", *more)
        findings = json.loads(out)["findings"]
        assert status == bool(findings) and all(x["evidence"] and x["fix"] for x in findings)
        return [finding["cause"] for finding in findings]

    return command


def plant(path, own=(), **changes):
    config = json.loads((path / "config.json").read_text())
    tiny.edit_json(
        path / "config.json", dflash_config=config["dflash_config"] | dict(own), **changes
    )


def test_a_healthy_drafter_has_no_findings(causes, patient):
    assert causes(patient) == []


@pytest.mark.parametrize(
    ("cause", "own", "changes"),
    [
        ("taps", {"target_layer_ids": [0, 1]}, {}),
        ("taps", {"target_layer_ids": [2, 3]}, {}),
        ("rotary_base", {}, {"rope_parameters": {"rope_type": "default", "rope_theta": 10}}),
        ("mask_id", {"mask_token_id": 5}, {}),
        ("embedding_scale", {"input_embedding_scale": 48**0.5}, {}),
        ("window", {}, {"sliding_window": 3}),
    ],
)
def test_a_slip_in_the_config_is_named_and_repaired(causes, patient, cause, own, changes, tmp_path):
    before = DrafterCheckpoint(patient).config
    tiny.edit_json(patient / "blockdraft.json", trained_as=...)  # Experiment alone must find it.
    plant(patient, own, **changes)
    assert causes(patient, "--fix-to", tmp_path / "fixed") == [cause]
    assert DrafterCheckpoint(tmp_path / "fixed").config == before


def test_several_slips_are_ranked_even_if_one_hardly_shows(causes, patient, tmp_path):
    before = DrafterCheckpoint(patient).config
    plant(patient, {"target_layer_ids": [3, 0]}, is_causal=True, use_sliding_window=False)
    first, *others = causes(patient, "--fix-to", tmp_path / "fixed")
    assert (first, set(others)) == ("taps", {"causality", "context_length"})
    assert DrafterCheckpoint(tmp_path / "fixed").config == before


def test_a_tap_past_the_last_layer(causes, patient):
    plant(patient, {"target_layer_ids": [3, 4]})
    assert causes(patient) == ["taps"]


def test_overflow(causes, patient):
    old = DrafterCheckpoint(patient)
    weights = {name: old.tensors.floats(name) for name in old.tensors.shapes}
    weights["layers.0.mlp.down_proj.weight"][0, 0] = np.nan
    save_drafter(patient, old.fields.values, weights, old.side.values)
    assert causes(patient) == ["overflow"]


def test_another_model(causes, patient, tmp_path):
    for name, changes in [("tuned", {"seed": 1}), ("wider", {"hidden_size": 64})]:
        other = tiny.save(tiny.model(**changes), tmp_path / name)
        assert causes(patient, model=other)[0] == "different_target"


def test_another_template_or_thinking_mode(causes, patient, folder, tmp_path):
    assert causes(patient, "--thinking")[0] == "thinking"
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    assert causes(patient, model=other)[0] == "chat_template"


def test_prompts_from_another_domain(causes, patient, healthy, monkeypatch, tmp_path):
    known = doctor.load_suites([str(healthy / "prompts.txt")], (), 2)
    monkeypatch.setattr(doctor, "load_suites", lambda *_: known)
    (tmp_path / "other.txt").write_text("Qu'est-ce que c'est ?\nWas ist das?\n")
    assert causes(patient, prompts=tmp_path / "other.txt")[0] == "domain"


def test_a_machine_on_which_rows_are_dear(causes, patient, monkeypatch):
    monkeypatch.setattr(doctor, "pass_seconds", lambda _, rows, **__: {n: n for n in rows})
    assert causes(patient) == ["verification_cost"]


def test_no_drafter_and_a_useless_one(causes, drafter_folder):
    assert causes("auto") == ["no_drafter"]
    assert causes(drafter_folder)[0] == "weights"


def test_a_drafter_that_trained_too_little_is_not_called_damaged(causes, train, tmp_path):
    train("run", steps=1)
    assert causes(tmp_path / "run") == ["undertrained"]
