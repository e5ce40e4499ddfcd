"""GGUF files as models: what they compute, and how those that cannot run are refused."""

import os
import random
import re
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import tiny
from ggufs import QUANTIZED_TYPES, save_gguf, settings_of, tensors_of
from oracles import ACCURACIES, EagerTreeProposer, Oracle
from variants import LINEAR, MIXED, VARIANTS, assert_matches, made_from

from blockdraft import LLM, BlockdraftError
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling

FUZZ_ROUNDS = int(os.environ.get("BLOCKDRAFT_FUZZ_ROUNDS", 1500)) // 75
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 128,
}
WINDOW = {"attention.sliding_window": 9}
GEMMA3 = WINDOW | {
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 2.0,
    "rope.freq_base_swa": 70.0,
}
# An architecture, the model's settings, and the file's.
SPELLINGS = {
    "llama": ("llama", VARIANTS["biased"], {}),
    "tied": ("llama", VARIANTS["tied"], {"tensor_data_layout": "Meta AI original pth"}),
    "older linear": ("llama", VARIANTS["linear rotary"], {"rope.scale_linear": LINEAR["factor"]}),
    "unscaled": ("llama", {}, {"rope.scaling.type": "none", "rope.scaling.factor": 8.0}),
    "qwen2": ("qwen2", {"family": "qwen2"}, {"attention.head_count_kv": [2] * 4}),
    "yarn": ("qwen3", VARIANTS["qwen3 yarn"], YARN),
    "vLLM's yarn": (
        "qwen3",
        VARIANTS["qwen3 yarn"],
        YARN | {"rope.scaling.yarn_attn_factor": 0.878},
    ),
    "smollm3": (
        "smollm3",
        {"family": "smollm3", "no_rope_layers": [0, 1, 1, 1]},
        {"attention.rope_pattern": [False, True, True, True]},
    ),
    "granite": (
        "granite",
        VARIANTS["granite"],
        {"attention.scale": 0.4, "embedding_scale": 3.0, "residual_scale": 0.6, "logit_scale": 1.7},
    ),
    "ministral 3": (
        "mistral3",
        VARIANTS["ministral 3"],
        YARN
        | {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 16}
        | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.3},
    ),
    "mistral small": ("mistral3", {"family": "mistral", "sliding_window": None}, {}),
    "gemma 2": (
        "gemma2",
        VARIANTS["gemma 2"],
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "early gemma 2": ("gemma2", {"family": "gemma2", "query_pre_attn_scalar": 12}, {}),
    "gemma 3": (
        "gemma3",
        VARIANTS["gemma 3"],
        GEMMA3 | {"attention.sliding_window_pattern": ["sliding" in kind for kind in MIXED]},
    ),
    "gemma 3 period": (
        "gemma3",
        VARIANTS["gemma 3"] | {"layer_types": MIXED[:2] * 2},
        GEMMA3 | {"attention.sliding_window_pattern": 2},
    ),
    "gemma 3 without windows": (
        "gemma3",
        VARIANTS["gemma 3"] | {"layer_types": ["full_attention"] * 4},
        GEMMA3 | {"attention.sliding_window": None},
    ),
    "phi 3": ("phi3", VARIANTS["phi 3"], WINDOW),
    "a window beyond any context": (
        "phi3",
        {"family": "phi3"},
        {"attention.sliding_window": 2**31 - 1},
    ),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_file_matches_transformers(case, tmp_path):
    architecture, config, settings = SPELLINGS[case]
    made = made_from(config)
    assert_matches(
        tiny.native(save_gguf(tmp_path / "m", made, architecture, settings=settings)), made
    )


def test_rotary_divisors_are_tensors(tmp_path):
    made = made_from(VARIANTS["phi 4"])
    rope = made.config.rope_parameters
    tensors = {
        f"rope_factors_{x}.weight": np.float32(rope[f"{x}_factor"]) for x in ("short", "long")
    }
    settings = {
        "rope.dimension_count": 6,
        "rope.scaling.original_context_length": 64,
        "rope.scaling.attn_factor": 1.5**0.5,
    }
    path = save_gguf(tmp_path / "m", made, "phi3", settings=settings, tensors=tensors)
    assert_matches(tiny.native(path), made)


def test_queries_keys_and_values_may_be_one_tensor(tmp_path):
    stored, tensors = tensors_of(made := made_from(VARIANTS["biased"])), {}
    for name in [name for name in stored if ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{letter}") for letter in "qkv"]
        tensors |= dict.fromkeys(parts)
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate([stored[x] for x in parts])
    assert_matches(tiny.native(save_gguf(tmp_path / "m", made, tensors=tensors)), made)


@pytest.fixture(scope="module")
def wide():
    return tiny.model(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=2)


@pytest.mark.parametrize("types", [*zip(QUANTIZED_TYPES), QUANTIZED_TYPES], ids="+".join)
def test_a_quantised_file_is_near_its_values_and_drafting_keeps_its_text(wide, types, tmp_path):
    target = tiny.native(path := save_gguf(tmp_path / "m", wide, types=types))
    values = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
    floats = tiny.native(save_gguf(tmp_path / "floats", wide, tensors=values))
    ours, exact = (tiny.feed(x, x.new_cache(0), tiny.tokens(40))[0] for x in (target, floats))
    assert 0 < np.std(ours - exact) < 0.05 * np.std(exact)

    for temperature in (0, 0.8):
        request = Request(tiny.tokens(9), 40, Sampling(temperature, seed=1))
        plain = tiny.run(target, None, request)
        for accuracy in ACCURACIES.values():
            proposer = EagerTreeProposer(Oracle(plain.tokens, accuracy), lookup=False)
            drafted = tiny.run(target, proposer, request)
            assert drafted.output == plain.output and drafted.guesses
            assert (drafted.steps < plain.steps) == (accuracy > 0)


@pytest.fixture(scope="module")
def file(reference, tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", reference)


def test_a_file_alone_gives_its_folders_answer_without_pytorch(file, folder, drafter_folder):
    script = (
        "import sys, blockdraft; "
        "print(blockdraft.LLM(*sys.argv[1:], threads=1).generate('Hi', max_tokens=20).token_ids); "
        "assert not {'torch', 'transformers', 'gguf'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, file, drafter_folder])
    expected = LLM(folder, "none", backend="native", threads=1).generate("Hi", max_tokens=20)
    assert output.decode().strip() == str(expected.token_ids)


def test_a_file_of_floats_is_quantised_as_its_folder_is(file, folder):
    targets = (tiny.native(path, quantize="int4") for path in (file, folder))
    np.testing.assert_array_equal(*(tiny.feed(x, x.new_cache(0), [1, 2, 3])[0] for x in targets))


def test_bench_and_doctor_take_a_file(cli, file, folder, drafter_folder, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Hello\n")
    shared = "--prompts", prompts, "--threads=1"
    status, table, _ = cli(
        "bench", "--model", file, "--drafter", drafter_folder, *shared, "--max-tokens=8"
    )
    assert status == 0 and "plain" in table
    ours, theirs = (
        cli("doctor", "--drafter", drafter_folder, "--model", x, *shared) for x in (file, folder)
    )
    assert ours[:2] == (theirs[0], theirs[1].replace(str(folder), str(file))) and ours[1]


def test_train_and_export_take_a_file(cli, train, file, tmp_path):
    assert train("run", "--threads=1", model=file)[0] == 0
    out = tmp_path / "drafter.gguf"
    assert cli("export", tmp_path / "run", "--model", file, "--format=gguf", "--out", out)[0] == 0
    plain, drafted = (
        LLM(file, drafter, threads=1).generate("Hi", max_tokens=30) for drafter in ("none", out)
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.accepted_guesses + drafted.rejected_guesses


TQ2_0 = gguf.GGMLQuantizationType.TQ2_0, np.zeros((256, 66), np.uint8)
REFUSALS = {
    "blk.1.ffn_up.weight in .* is TQ2_0": {"tensors": {"blk.1.ffn_up.weight": TQ2_0}},
    "lacks the tensor blk.1.attn_k.weight": {"tensors": {"blk.1.attn_k.weight": None}},
    "lacks the tensor token_embd": {"tensors": {"token_embd.weight": None}},
    "the tensor output.bias": {"tensors": {"output.bias": np.zeros(tiny.VOCAB, np.float32)}},
    "architecture 'mamba'": {"metadata": {"general.architecture": "mamba"}},
    "a multimodal projector": {"metadata": {"general.architecture": "clip"}},
    "a drafter, not a model": {"metadata": {"general.architecture": "dflash"}},
    "an adapter, not a model": {"metadata": {"general.type": "adapter"}},
    "prism.hadamard.version": {"metadata": {"prism.hadamard.version": 1}},
    "pre-tokenizer 'unheard-of'": {"metadata": {"tokenizer.ggml.pre": "unheard-of"}},
    "llama.expert_count": {"settings": {"expert_count": 8}},
    "llama.attention.scale": {"settings": {"attention.scale": 0.5}},
    "not causal": {"settings": {"attention.causal": False}},
    "attn_factor": {"settings": YARN | {"rope.scaling.attn_factor": 2.0}},
    "llama.attention.layer_norm_rms_epsilon in .* is missing": {
        "settings": {"attention.layer_norm_rms_epsilon": None}
    },
    "llama.attention.head_count_kv in .* is 3": {"settings": {"attention.head_count_kv": 3}},
    "llama.block_count in .* at most": {"settings": {"block_count": 2**31 - 1}},
    "lacks the tensor blk.2.attn_norm.weight": {"settings": {"block_count": 4096}},
    "the tensor blk.1.": {"settings": {"block_count": 1}},
    "blk.0.ffn_gate.weight in .* has shape": {"settings": {"feed_forward_length": 2**31 - 1}},
    "quantised already; drop --quantize": {"types": ["Q4_0"], "options": ["--quantize=int8"]},
    "native back end; drop --backend": {"options": ["--backend=torch"]},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_file_that_cannot_run_gets_one_line_before_anything_loads(
    cli, wide, message, tmp_path, monkeypatch
):
    monkeypatch.delattr("blockdraft.api.loading.NativeTarget")
    changes = dict(REFUSALS[message])
    options = changes.pop("options", [])
    path = save_gguf(tmp_path / "model.gguf", wide, **changes)
    status, output, notes = cli("generate", "Hi", "--model", path, *options)
    assert status and not output and len(notes.splitlines()) == 1
    assert re.search(message, notes)


ODD_VALUES = [None, True, False, 0, -1, 1, 2, 3, 4096, 2**31 - 1, 2**63, 0.5, 1e-45, 3e38, 1.0]
ODD_VALUES += [float("nan"), float("inf"), "", "yarn", "longrope", "llama3", "two\nlines"]
ODD_VALUES += [[0], [1, 2], [True] * 4, ["a"], [2**31 - 1] * 4, [0.5, 0.5]]
ODD_SHAPES = [(1,), (6,), (48,), (1, 48), (48, 1), (48, 48), (2, 24, 48), (260, 48), (1, 1, 1, 48)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", SPELLINGS)
def test_any_setting_or_shape_gives_text_or_one_line(case, tmp_path):
    architecture, config, settings = SPELLINGS[case]
    made, choose = made_from(config), random.Random(case).choice
    keys = [*settings_of(made.config), *[*settings, *YARN, *WINDOW] * 2, "rope.dimension_count"]
    names = [
        *tensors_of(made, architecture),
        *["token_embd.weight", "output.weight", "rope_freqs.weight", "blk.0.attn_qkv.weight"] * 5,
    ]
    answers = 0
    for number in range(FUZZ_ROUNDS):
        changed, tensors = settings | {choose(keys): choose(ODD_VALUES)}, {}
        if number % 4 == 0:
            changed, tensors = settings, {choose(names): np.ones(choose(ODD_SHAPES), np.float32)}
        path = save_gguf(tmp_path / "m", made, architecture, settings=changed, tensors=tensors)
        tracemalloc.start()
        try:
            answers += bool(LLM(path, "none", threads=1).generate("Hi", max_tokens=2).token_ids)
        except BlockdraftError as error:
            assert ";" in str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 100e6
    assert 0 < answers < FUZZ_ROUNDS
