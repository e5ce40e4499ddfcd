"""What only a real CUDA device can show. All of it is skipped unless one is named:

CUDA_VISIBLE_DEVICES=0 python -m pytest tests/backends/test_cuda.py
"""

import copy
import json

import numpy as np
import peft
import pytest
import tiny
import torch
from backends.test_dense_step import drafted_rows, plain_rows
from backends.test_torch_backend import FAMILIES, PROMPT, check_overflow
from oracles import ACCURACIES, EagerTreeProposer, oracle_for

from blockdraft import LLM
from blockdraft.backends.pytorch.loading import adopt
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SHAPES = {
    "llama": {"attention_bias": True, "num_attention_heads": 6, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 128},
    "smollm3": {"head_dim": 80, "no_rope_layers": [1, 0]},
}


def dense(name, dtype):
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 8192, "initializer_range": 0.1}
    return tiny.model(name, **shape, **SHAPES[name]).to("cuda", getattr(torch, dtype))


@torch.no_grad()
def logits_of(made, text):
    return made(torch.tensor([text], device="cuda")).logits[0].float().cpu().numpy()


def generated(made, count):
    prompt = torch.tensor([PROMPT], device="cuda")
    return made.generate(prompt, max_new_tokens=count, eos_token_id=None)[0].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_decodes_as_transformers_does(family):
    made = tiny.model(family.split()[0], **FAMILIES[family]).cuda()
    target, expected = adopt(made, family), generated(made, 16)
    for accuracy in ACCURACIES.values():
        plain, oracle = oracle_for(target, request := Request(PROMPT, 16), accuracy)
        jobs = tiny.run(target, EagerTreeProposer(oracle, forks=target.forks), request, request)
        alone = tiny.run(target, EagerTreeProposer(oracle, forks=target.forks), request)
        assert [job.tokens for job in (plain, alone, *jobs)] == [expected] * 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", SHAPES)
def test_the_step_is_as_precise_as_transformers_and_the_same_drafted_or_plain(name, dtype):
    target = adopt(made := dense(name, dtype), name)
    assert target.recorder and bool(target._step.fused) == (dtype != "float32")
    for start in (3, 220, 4060):  # Across the window's end, and across buckets' ends.
        plain = plain_rows(target, text := tiny.tokens(start + 80), start)
        np.testing.assert_array_equal(drafted_rows(target, text, start), plain)
        exact = logits_of(copy.deepcopy(made).double(), text)[start:]
        theirs, ours = logits_of(made, text)[start:], plain[:, : tiny.VOCAB]
        assert np.std(ours - exact) < 1.5 * np.std(theirs - exact) + 1e-5


def test_a_text_that_outgrows_the_graphs_keeps_its_bits(monkeypatch):
    roomy = adopt(made := dense("qwen3", "bfloat16"), "tiny")
    monkeypatch.setattr(type(roomy), "available_memory", lambda _: 0)
    cramped, text = adopt(made, "tiny"), tiny.tokens(300)
    np.testing.assert_array_equal(drafted_rows(cramped, text, 200), plain_rows(roomy, text, 200))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_guess_that_overflows_harms_nothing(dtype, monkeypatch):
    check_overflow(made := dense("qwen3", dtype), adopt(made, "tiny"), True, monkeypatch)


@pytest.mark.parametrize("limits", [{}, {"top_k": 5, "top_p": 0.8}, {"top_p": 0.7, "min_p": 0.2}])
def test_the_device_samples_as_the_native_back_end_does(limits, reference, target):
    request = Request(PROMPT, 30, Sampling(0.9, seed=2**64 - 5, **limits))
    expected, oracle = oracle_for(target, request, 0.6)
    on_device = adopt(copy.deepcopy(reference).cuda(), "tiny")
    assert tiny.run(on_device, EagerTreeProposer(oracle), request).tokens == expected.tokens


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["model.norm", "model.layers.1.mlp", "model.layers.0.mlp.up_proj"])
def test_fused_kernels_leave_out_no_hook(name, when):
    made, text = dense("qwen3", "float16"), tiny.tokens(20)
    target, bare = adopt(made, "tiny"), logits_of(made, text)[3:]
    made.get_submodule(name).register_forward_hook(lambda _, inputs, output: -output)
    target = adopt(made, "tiny") if when == "before" else target
    ours = plain_rows(target, text, 3)[:, : tiny.VOCAB]
    assert abs(ours - logits_of(made, text)[3:]).max() < 0.03 < abs(ours - bare).max()


def test_a_failing_triton_costs_only_speed(monkeypatch, caplog):
    monkeypatch.setattr("blockdraft.backends.pytorch.dense.fused.kernels", None)
    target, text = adopt(made := dense("qwen3", "float16"), "tiny"), tiny.tokens(80)
    assert target.recorder and "without fused kernels" in caplog.text
    np.testing.assert_array_equal(
        rows := drafted_rows(target, text, 3), plain_rows(target, text, 3)
    )
    np.testing.assert_allclose(rows[:, : tiny.VOCAB], logits_of(made, text)[3:], atol=0.03)


def test_an_adapter_is_applied():
    bare = generated(made := tiny.model().cuda(), 12)
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    target = adopt(peft.get_peft_model(made, lora), "tiny")
    assert tiny.run(target, None, Request(PROMPT, 12)).tokens == generated(made, 12) != bare


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("arch", ["relay", "dflash", "dflash2", "dspark"])
def test_a_drafter_trains_and_drafts_on_the_device(arch, dtype, train, tmp_path, caplog):
    folder = tiny.save(tiny.model().to(getattr(torch, dtype)), tmp_path / "model")
    status, _, notes = train("run", model=folder, arch=arch, steps=40)
    assert status == 0 and "using PyTorch on cuda" in notes, notes
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [line["loss"] for line in map(json.loads, lines) if "loss" in line]
    assert np.isfinite(losses).all() and losses
    plain, drafted = (
        LLM(folder, drafter).generate("Question 1", max_tokens=60)
        for drafter in ("none", tmp_path / "run")
    )
    assert drafted.token_ids == plain.token_ids and drafted.backend == "torch"
    assert "more slowly" not in caplog.text
