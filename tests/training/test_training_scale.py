"""Planning, answers from a server, and several processes."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from fastapi import Response
from servers import server_thread

from blockdraft import LLM
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.formats.safetensors import Tensors
from blockdraft.serving.limits import Limits
from blockdraft.training import planning, trial
from blockdraft.training.data import gathering
from blockdraft.training.data.corpus import Corpus
from blockdraft.training.data.vocabulary import rank_tokens
from blockdraft.training.design import drafter_config
from blockdraft.training.recipe import Recipe
from blockdraft.training.run import Run


def test_more_compute_buys_depth_and_slow_answers_get_more_of_the_time(target):
    def design(seconds, **settings):
        speeds = planning.Speeds(1000, 1e9)
        return planning.design(target, tiny.MASK, Recipe(**settings), speeds, seconds)

    assert [design(seconds)["num_hidden_layers"] for seconds in (1, 10**7)] == [1, 5]
    assert design(10**7, layers=2)["num_hidden_layers"] == 2
    assert design(10**7, steps=1)["num_hidden_layers"] == 1  # The clock then plays no part.
    assert planning.answer_share(Recipe(), 50, 300) > planning.answer_share(Recipe(), 500, 300)


def test_a_hopeless_budget_is_refused_with_one_that_is_not(train, monkeypatch):
    monkeypatch.setattr(planning.Speeds, "measure", lambda *_: planning.Speeds(50, 1e9))
    monkeypatch.setattr(trial, "anchors_per_second", lambda *_: 100)
    monkeypatch.setattr(Run, "train", lambda *_: None)
    arguments = {"steps": 0, "answers": 0, "answer_tokens": 1000}
    status, _, notes = train("run", "--minutes", 3, **arguments)
    assert status == 1 and "too few to expect a gain" in notes
    minutes = int(re.search(r"--minutes (\d+)", notes)[1])
    assert "little or nothing" in train("run", "--minutes", minutes / 5, **arguments)[2]
    status, _, notes = train("run", "--minutes", minutes, **arguments)
    assert status == 0 and "measured at the end" in notes and "or nothing" not in notes


@pytest.mark.parametrize("width", [2048, 2560, 4096, 5120, 8192])
def test_tensor_parallelism_can_divide_a_large_drafters_heads(target, width):
    identity = replace(target.identity, hidden_size=width, head_dim=128)
    config = drafter_config(Recipe(layers=1, block_size=5), identity, tiny.MASK)
    assert config["num_attention_heads"] % 8 == config["intermediate_size"] % 8 == 0


def test_the_papers_recipe_runs_and_can_be_overridden(train, folder, tmp_path):
    status, _, notes = train("run", "--preset", "paper", "--tensorboard", steps=20, taps=2)
    assert status == 0 and "GB of disk" in notes
    checkpoint = DrafterCheckpoint(tmp_path / "run")
    config = checkpoint.config
    assert (config.decoder.windows, config.block_size, config.selector) == ((0,) * 5, 16, None)
    assert len(config.taps) == 2 and not checkpoint.ranking
    assert LLM(folder, tmp_path / "run", paper=True).generate("Hi", max_tokens=20).steps

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    records = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert board.Scalars("loss")[0].value == pytest.approx(next(records)["loss"])


def test_a_log_shows_how_far_answering_has_come(train, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "_LOG_INTERVAL", 0)
    notes = train("run", steps=1)[2]
    corpus = Corpus(tmp_path / "run/answers")
    assert ": 16 answers, " in notes
    assert f": {len(corpus)} answers, {corpus.answer_tokens:,} tokens" in notes


def test_some_answers_run_on_past_their_end(train, tmp_path):
    train("run", answers=40, long_tokens=300, steps=1)
    lengths = {x.number: x.answer_length for x in Corpus(tmp_path / "run/answers").outlines}
    assert lengths.pop(39) == 300 and max(lengths.values()) == 20


def test_a_warm_start_keeps_the_tokens_that_it_knew():
    example = SimpleNamespace(tokens=np.array([5, 6, 6]), prompt_length=1)
    assert rank_tokens([example], 10, known=[9, 8])[:4].tolist() == [9, 8, 6, 5]


def test_a_server_can_write_the_answers(train, model, tmp_path):
    failures = iter(range(3))

    def unreliable(app):
        async def serve(scope, receive, send):
            count = next(failures, None) if scope.get("method") == "POST" else None
            refusal = Response(status_code=400 if count == 0 else 503)
            await (app if count is None else refusal)(scope, receive, send)

        return serve

    train("local", answers=8)
    with server_thread(model, Proposer(), Limits(1 << 30, 0), unreliable) as port:
        assert train("remote", "--answers-from", f"http://127.0.0.1:{port}", answers=8)[0] == 0
    assert next(failures, None) is None
    local, remote = (Corpus(tmp_path / name / "answers") for name in ("local", "remote"))
    assert len(remote) == len(local) - 1  # A refusal is skipped, and a failure tried again.
    for theirs in remote.outlines:
        ours = local.load(theirs.number)
        # Stray bytes come back as three-byte replacement characters, which cut the text short.
        shared = model.tokenizer.decode(theirs.tokens.tolist()).rstrip("\ufffd")
        assert model.tokenizer.decode(ours.tokens.tolist()).startswith(shared)
        features, prompt = remote.load(theirs.number).features, ours.prompt_length
        assert len(features) == len(theirs.tokens) - 1
        np.testing.assert_array_equal(features[:prompt], ours.features[:prompt])

    status, _, notes = train("gone", "--answers-from", f"http://127.0.0.1:{port}")
    assert status == 1 and f"{port}/v1 failed" in notes


@pytest.mark.parametrize(("code", "status"), [(413, 0), (422, 0), (500, 0), (401, 1)])
def test_a_prompt_that_a_server_cannot_take_is_skipped(train, model, code, status, monkeypatch):
    monkeypatch.setattr("blockdraft.evaluation.endpoint._RETRIES", 0)
    failures = [Response("Out of ink", status_code=code)]

    def refusing(app):
        async def serve(scope, receive, send):
            is_due = failures and scope.get("method") == "POST"
            await (failures.pop() if is_due else app)(scope, receive, send)

        return serve

    with server_thread(model, Proposer(), Limits(1 << 30, 0), refusing) as port:
        done = train("run", "--answers-from", f"http://127.0.0.1:{port}", answers=4)
    assert done[0] == status and "Out of ink" in done[2]


def test_the_plan_knows_when_the_prompts_run_out(train):
    assert "answer 40 prompts (about 800 tokens" in train("run", answers=0)[2]


@pytest.mark.parametrize("processes", [1, 2, 3, 4, 8])
def test_processes_share_long_and_short_answers_evenly(processes):
    recipe = Recipe()
    for runs_on in (False, True):
        numbers = [number for number in range(960) if recipe.runs_on(number) == runs_on]
        counts = np.bincount([recipe.answerer(number, processes) for number in numbers])
        assert counts.tolist() == [len(numbers) // processes] * processes


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun does not start there")
def test_two_processes_get_the_gradients_of_one(train, tmp_path):
    settings = {"steps": 1, "batch": 4, "precision": "float32", "optimizer": "adamw"}
    train("one", **settings)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1", "-m", "blockdraft"]
    arguments = map(str, train.arguments("two", "--backend=native", **settings))
    done = subprocess.run([*launcher, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("--drafter") == 1

    # After one step, Adam's mean is a tenth of the gradient.
    one, two = (Tensors(tmp_path / name / "state.safetensors") for name in ("one", "two"))
    means = [name for name in one.shapes if name.endswith(".mean")]
    assert sum(one[name].any() for name in means) > 10
    for name in means:
        np.testing.assert_allclose(two[name], one[name], atol=1e-3 * np.abs(one[name]).max())
