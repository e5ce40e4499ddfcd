import tracemalloc

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import _kernels
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.engine.protocols import Segment
from blockdraft.engine.tree import Tree
from blockdraft.models.checkpoint import TargetCheckpoint

each_build = pytest.mark.parametrize("kernels", _kernels.supported_kernels(), ids=lambda k: k.name)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
ODD = {"hidden_size": 35, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 38}
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "odd sizes": ODD,
    "llama3 rotary": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "qwen3": {"family": "qwen3", **ODD},
    "qwen3 yarn": {"family": "qwen3", "rope_parameters": YARN | {"rope_theta": 500.0}},
    "qwen3 sliding": {"family": "qwen3", **SLIDING},
}


def load(folder, threads=1, kernels=None, int8=False):
    return NativeTarget(
        TargetCheckpoint("tiny", folder), Runtime(threads, kernels).quantizing(int8)
    )


def assert_matches(target, reference):
    text, taps, cache = tiny.tokens(90), (2, 0, 3), target.new_cache(0)
    parts = [tiny.feed(target, cache, part, taps) for part in (text[:70], text[70:71], text[71:])]
    logits, features = (np.concatenate(each) for each in zip(*parts, strict=True))
    with torch.no_grad():
        output = reference(torch.tensor([text]), output_hidden_states=True)
    np.testing.assert_allclose(logits, output.logits[0], atol=3e-4)
    # Tap i is hidden_states[i + 1], compared as tensors.
    states = torch.cat([output.hidden_states[tap + 1][0] for tap in taps], dim=-1)
    np.testing.assert_allclose(features, states, atol=2e-3)


@each_build
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_features_match_transformers(variant, kernels, tmp_path):
    reference = tiny.model(**VARIANTS[variant])
    assert_matches(load(tiny.save(reference, tmp_path), kernels=kernels), reference)


@each_build
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_weights(dtype, kernels, tmp_path):
    reference = tiny.model("qwen3")
    for parameter in reference.parameters():
        parameter.data = parameter.data.to(dtype)
    tiny.save(reference, tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(load(tmp_path, kernels=kernels), reference.float())


@pytest.mark.parametrize("scaling", [None, LLAMA3, YARN, {"type": "linear", "factor": 2.0}])
def test_the_older_rotary_spelling(scaling, tmp_path):
    reference = tiny.model(rope_parameters=(scaling or {}) | {"rope_theta": 321.0})
    config = tiny.save(reference, tmp_path) / "config.json"
    tiny.edit_json(config, rope_parameters=..., rope_theta=321.0, rope_scaling=scaling)
    assert_matches(load(tmp_path), reference)


@pytest.fixture(
    scope="module",
    params=[(kernels, int8) for kernels in _kernels.supported_kernels() for int8 in (False, True)],
    ids=lambda pair: pair[0].name + " int8" * pair[1],
)
def twins(request, tmp_path_factory):
    """One model, with full and sliding layers, on one thread and on three."""
    made = tiny.model("qwen3", hidden_size=256, intermediate_size=1100, **SLIDING)
    folder = tiny.save(made, tmp_path_factory.mktemp("twins"))
    return load(folder, 1, *request.param), load(folder, 3, *request.param)


@given(
    context=st.integers(1, 70),
    forks=st.lists(st.integers(0, 3), max_size=24),
    others=st.integers(1, 40),
)
def test_a_row_has_the_same_bits_in_any_pass(twins, context, forks, others):
    alone, crowded = twins
    prompt, tree = tiny.tokens(context), Tree(7)
    for token, back in enumerate(forks):
        tree.add(max(0, len(tree) - 1 - back), token)
    cache = crowded.new_cache(0)
    tiny.feed(crowded, cache, prompt)
    stranger = Segment(crowded.new_cache(0), Tree.chain(tiny.tokens(others, 1)), 1)
    logits = crowded.verify([stranger, Segment(cache, tree, len(tree))], ())[1].logits.copy()

    path = [len(tree) - 1]
    while path[0]:
        path.insert(0, tree.parents[path[0]])
    plain = alone.new_cache(0)
    tiny.feed(alone, plain, prompt)
    for node in path:
        row = tiny.feed(alone, plain, [tree.tokens[node]])[0][0]
        np.testing.assert_array_equal(logits[node], row)
    cache.commit(path)
    after = tiny.feed(crowded, cache, [5, 6])[0]
    np.testing.assert_array_equal(after, tiny.feed(alone, plain, [5, 6])[0])


def test_a_retired_cache_holds_no_more_than_it_reports(target):
    tracemalloc.start()
    cache = target.new_cache(5000)
    tiny.feed(target, cache, tiny.tokens(40))
    size = cache.retire()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == 64 * target.cache_bytes_per_token and held < 1_000_000
