"""The step that CUDA runs, here on the CPU, with a stand-in for its graphs."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import peft
import pytest
import tiny
import torch
from backends.test_torch_backend import check_overflow
from drafters.test_relay import relay_config
from oracles import EagerTreeProposer, oracle_for
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from variants import VARIANTS, made_from

from benchmarks.speed import gpu
from blockdraft.backends.pytorch.dense.drafter import load_drafter
from blockdraft.backends.pytorch.dense.graphs import Recorder
from blockdraft.backends.pytorch.dense.step import product_for
from blockdraft.backends.pytorch.dense.target import DenseTarget
from blockdraft.backends.pytorch.dense.wiring import is_stock
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.loop import Engine
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.protocols import Segment
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling
from blockdraft.engine.tree import Tree

WITHOUT_WINDOWS = ("smollm3 plain", "mistral without a window", "qwen2 tuned yarn")
SLIDING = ["sliding_attention"] * 2
OTHER_GRAPHS = 1 + 4 * 2  # Committing, and each method of choosing for one row and for many.


class Tape:
    """Like graphs, it replays operations on the same tensors, and cannot consult the host.

    They share memory, so a replay spoils the results of all others.
    """

    def __init__(self):
        self.recorded = self.replayed = 0
        self._results = []

    def record(self, run):
        calls, fresh = [], {}

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                assert not any(x in str(operation) for x in ("scalar_dense", "nonzero", "lift"))
                calls.append((operation, args, kwargs or {}, operation(*args, **kwargs or {})))
                return calls[-1][-1]

        with Recording():
            result = run()
        self.recorded += 1
        self._results += (results := [*filter(torch.is_tensor, tree_leaves(result))])

        def replay():
            self.replayed += 1
            fresh.clear()
            for tensor in self._results:
                tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
            for operation, *inputs, old in calls:
                args, kwargs = tree_map(lambda x: fresh.get(id(x), x), inputs)
                new = operation(*args, **kwargs)
                fresh.update(zip(map(id, tree_leaves(old)), tree_leaves(new), strict=True))
            for tensor in results:
                tensor.copy_(fresh[id(tensor)])
            return result

        return replay


def small(name="qwen3", dtype=torch.float32):
    """Widths are round, as real ones are: a CPU computes the ragged end of a tensor otherwise."""
    shape = {"intermediate_size": 96, "head_dim": 16, "max_position_embeddings": 600}
    return tiny.model(name, num_hidden_layers=2, **shape).to(dtype)


def prefill(target, text):
    cache = target.new_cache(0)
    target.verify([Segment(cache, Tree.chain(text), 0)], ())
    cache.commit(range(len(text)))
    return cache


def drafted_rows(target, text, start):
    """The logits and features of `text[start:]`, each found among wrong guesses."""
    random, cache, rows = np.random.default_rng(0), prefill(target, text[:start]), []
    while (known := cache.length) < len(text):
        tree, path = Tree(text[known]), [0]
        for token in text[known + 1 :][: random.choice([0, 1, 3, 12])]:
            for _ in range(random.integers(4)):
                tree.add(random.integers(len(tree)), random.integers(256))
            path.append(tree.add(path[-1], token))
        (output,) = target.verify([Segment(cache, tree, len(tree))], (0, 1))
        rows.append(np.hstack([output.logits[path], output.features(path).float().cpu()]))
        cache.commit(path)
    return np.vstack(rows)


def plain_rows(target, text, start):
    cache = prefill(target, text[:start])
    rows = (tiny.feed(target, cache, [token], (0, 1)) for token in text[start:])
    return np.vstack([np.hstack([logits, features.float().cpu()]) for logits, features in rows])


@pytest.mark.parametrize("start", [3, 220])  # Across the window's end, and across a bucket's.
@pytest.mark.parametrize(("name", "dtype"), [("llama", "bfloat16"), ("qwen3", "float32")])
def test_a_row_has_the_same_bits_drafted_or_plain(name, dtype, start):
    made, text = small(name, getattr(torch, dtype)), tiny.tokens(start + 80)
    target = DenseTarget(made, name, fixed=True)
    plain = plain_rows(target, text, start)
    np.testing.assert_array_equal(drafted_rows(target, text, start), plain)
    if dtype == "float32":
        expected = made(torch.tensor([text])).logits[0, start:].detach()
        np.testing.assert_allclose(plain[:, : tiny.VOCAB], expected, atol=2e-3)


@pytest.mark.parametrize("name", ["qwen2", "smollm3", "mistral", *WITHOUT_WINDOWS])
def test_llamas_kin_take_the_step_unless_they_have_windows(name):
    made, text = made_from(VARIANTS[name]), tiny.tokens(30)
    assert DenseTarget.supports(made) == (name in WITHOUT_WINDOWS)
    if DenseTarget.supports(made):
        (target := DenseTarget(made, name, fixed=True)).record_graphs(Tape())
        logits = drafted_rows(target, text, 5)[:, : tiny.VOCAB]
        np.testing.assert_allclose(logits, tiny.logits_of(made, text)[5:], atol=2e-3)


@pytest.mark.parametrize("change", ["weights", "hook", "adapter"])
def test_a_model_that_is_changed_after_recording_answers_as_changed(change):
    (target := DenseTarget(made := small(), "tiny", fixed=True)).record_graphs(Tape())
    before = tiny.run(target, None, request := Request([1, 2, 3], 12)).tokens
    assert target.recorder
    if change == "weights":
        made.model.norm.weight = torch.nn.Parameter(-made.model.norm.weight)
    elif change == "hook":
        made.model.norm.register_forward_hook(lambda _, inputs, output: -output)
    else:
        peft.get_peft_model(made, peft.LoraConfig(lora_alpha=64, init_lora_weights=False))
    expected = tiny.run(DenseTarget(made, "tiny", fixed=True), None, request).tokens
    assert tiny.run(target, None, request).tokens == expected != before


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
@pytest.mark.parametrize("change", ["hook", "norm", "dtype", "adapter"])
def test_fused_kernels_are_only_for_layers_as_transformers_wrote_them(name, change):
    made = small(name, torch.bfloat16)
    assert is_stock(made)
    layer = made.model.layers[1]
    if change == "hook":
        layer.input_layernorm.register_forward_hook(lambda _, inputs, output: -output)
    elif change == "norm":
        layer.input_layernorm = torch.nn.LayerNorm(48, dtype=torch.bfloat16)
    elif change == "dtype":
        layer.input_layernorm.float()
    else:
        peft.get_peft_model(made, peft.LoraConfig(target_modules=["up_proj"]))
    assert not is_stock(made)


def test_graphs_are_made_at_the_start_and_change_no_bit():
    made, text, tape = small(dtype=torch.bfloat16), tiny.tokens(270), Tape()
    direct, replayed = (DenseTarget(made, "tiny", fixed=True) for _ in range(2))
    assert replayed.record_graphs(tape) and tape.recorded == 3 + OTHER_GRAPHS
    np.testing.assert_array_equal(drafted_rows(replayed, text, 245), plain_rows(direct, text, 245))
    assert tape.recorded == 3 + OTHER_GRAPHS and tape.replayed


def test_sequences_take_turns_in_the_graphs_cache_and_outgrow_it(monkeypatch):
    direct, replayed = (DenseTarget(small(), "tiny", fixed=True) for _ in range(2))
    monkeypatch.setattr(replayed, "available_memory", lambda: 0)
    assert replayed.record_graphs(tape := Tape()) and tape.recorded == 1 + OTHER_GRAPHS
    texts = tiny.tokens(246), tiny.tokens(9, 1)
    caches = {x: [prefill(x, text) for text in texts] for x in (direct, replayed)}
    for turn in range(24):
        ours, theirs = (tiny.feed(x, caches[x][turn % 2], [turn])[0] for x in caches)
        np.testing.assert_array_equal(ours, theirs)
    assert 12 < tape.replayed < 24


@pytest.mark.parametrize(
    "limits", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.8}, {"top_p": 0.7, "min_p": 0.2}]
)
def test_the_graphs_choose_and_commit_as_the_host_does(limits, monkeypatch):
    direct, replayed = (DenseTarget(small(), "tiny", fixed=True) for _ in range(2))
    replayed.record_graphs(Tape())
    replayed.chooses_on_device = True
    request = Request([1, 2, 3], 20, Sampling(**{"temperature": 0.9, "seed": 2**64 - 5} | limits))
    expected, oracle = oracle_for(direct, request, 0.6)
    monkeypatch.setattr("blockdraft.backends.pytorch.target.choose", None)
    assert tiny.run(replayed, None, request).tokens == expected.tokens
    monkeypatch.undo()
    assert tiny.run(replayed, EagerTreeProposer(oracle), request).tokens == expected.tokens


@pytest.mark.parametrize("arch", ["dflash", "dflash2", "relay"])
def test_the_drafters_graphs_guess_as_the_drafter_does(arch, tmp_path):
    """Past its window, with few and many new rows, and as two sequences take turns."""
    window = {"use_sliding_window": True, "sliding_window": 20, "layer_types": SLIDING}
    configure = relay_config if arch == "relay" else partial(tiny.drafter_config, arch == "dflash2")
    checkpoint = DrafterCheckpoint(tiny.save_random_drafter(tmp_path, configure(**window)))
    direct = load_drafter(checkpoint, target := DenseTarget(tiny.model(), "tiny"))
    target.recorder = tape = Tape()
    drafters = direct, load_drafter(checkpoint, target)
    contexts = {x: [x.new_context(), x.new_context()] for x in drafters}
    deepest = [1, 2, *[5] * (checkpoint.config.guesses - 3)]
    turns = [([0], 7), ([0], 3), ([0], 16), ([0], 0), ([0], 30), ([0], 1), ([1], 2), ([1], 5)]
    for seed, (chosen, rows) in enumerate([*turns, ([0, 1], 4), ([0], 1), ([1], 0), ([0], 2)]):
        features, text = torch.randn(rows, 2 * tiny.SHAPE["hidden_size"]), tiny.tokens(40, seed)
        paths = [[text[-1], *guesses] for guesses in ([], [1, 2], [3], [1, 4], deepest)]
        results = []
        for drafter, own in contexts.items():
            for index in chosen * bool(rows):
                drafter.extend(own[index], [features])
            drafts = drafter.draft([own[index] for index in chosen], [text] * len(chosen))
            results.append([x.candidates(path) for path in paths * 2 for x in drafts])
        np.testing.assert_allclose(*map(np.hstack, results), atol=1e-4)
    # A relay reads 4 times, runs 11 blocks, and steps to 6 nodes in each of 13 drafts.
    assert (tape.recorded, tape.replayed) == ((4, 4 + 11 + 6 * 13) if arch == "relay" else (1, 5))


def test_jobs_join_and_leave_the_one_that_the_graphs_serve():
    eager, replayed = DenseTarget(made := small(), "tiny"), DenseTarget(made, "tiny", fixed=True)
    replayed.record_graphs(Tape())
    text = tiny.tokens(30)
    requests = [Request(text[:20], 8), Request(text, 12), Request(text[:25], 3)]
    engine, jobs = Engine(replayed, EagerTreeProposer(None), PrefixCache(1 << 24)), []
    for request, steps in zip(requests, (4, 20, 9), strict=True):
        jobs.append(engine.submit(request))
        for _ in range(steps):
            engine.step()
    assert [x.tokens for x in jobs] == [x.tokens for x in tiny.run(eager, None, *requests)]
    assert jobs[2].cached_tokens


@pytest.mark.parametrize("on_device", [False, True])
def test_a_guess_that_overflows_leaves_nothing_in_a_bucket(on_device, monkeypatch):
    check_overflow(made := small(), DenseTarget(made, "x", fixed=True), on_device, monkeypatch)


def test_a_job_that_overflows_leaves_its_neighbour_the_rows_of_that_pass():
    """It runs again alone, which takes the graphs' cache from the other before that commits."""
    target = DenseTarget(made := small(), "tiny", fixed=True)
    target.record_graphs(Tape())
    text, bad = [1, 2, 3, 4, 5, 6, 7], 9
    expected = plain_rows(target, text, 3)[-1, : tiny.VOCAB]
    sound, spoilt = (prefill(target, text[:3]) for _ in range(2))
    tiny.feed(target, sound, text[3:4])
    segments = [Segment(sound, Tree.chain(text[4:6]), 2), Segment(spoilt, Tree.chain([4, bad]), 2)]
    with made.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: output.masked_fill(inputs[0][:, None] == bad, torch.inf)
    ):
        assert [x.anchor_only for x in target.verify(segments, ())] == [False, True]
    sound.commit([0, 1])
    np.testing.assert_allclose(tiny.feed(target, sound, text[6:])[0][0], expected, atol=1e-3)


def test_a_text_that_outgrows_the_graphs_cache_leaves_it_once(monkeypatch):
    target = DenseTarget(small(), "tiny", fixed=True)
    monkeypatch.setattr(target, "available_memory", lambda: 0)
    target.record_graphs(Tape())
    engine, places = Engine(target), []
    job = engine.submit(Request(tiny.tokens(188), 12))
    while engine.jobs:
        engine.step()
        places.append(job.cache.data)
    assert len(set(map(id, places))) == 3  # Its own, the graphs', and a larger one.


def test_a_recorder_keeps_its_graphs_and_gives_the_stream_back(monkeypatch):
    graphs, streams = weakref.WeakSet(), []

    class Graph:
        def __init__(self):
            graphs.add(self)

    @contextmanager
    def stream(own):
        streams.append(own)
        try:
            yield
        finally:
            streams.clear()

    @contextmanager
    def failing_capture(graph, pool, own, **options):
        streams.append(own)  # PyTorch's does not go back if ending the capture raises.
        yield
        raise RuntimeError("capture invalidated")

    for name in ("Stream", "graph_pool_handle", "synchronize", "device", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, **options: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    (recorder := Recorder(torch.device("cuda"))).record(list)
    gc.collect()
    assert len(graphs) == 1
    monkeypatch.setattr(torch.cuda, "graph", failing_capture)
    with pytest.raises(RuntimeError, match="invalidated"):
        recorder.record(list)
    assert not streams


@pytest.mark.parametrize(
    ("major", "dtype", "widens_first"),
    [(7, "bfloat16", True), (7, "float16", False), (9, "bfloat16", False), (9, "float32", True)],
)
def test_only_newer_gpus_are_asked_for_float32_from_bfloat16(
    major, dtype, widens_first, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    x = torch.ones(1, 2, 2, dtype=getattr(torch, dtype), device="meta")
    product = product_for(torch.device("cuda"), x.dtype)
    assert product(x, x).dtype == torch.float32
    assert (product is product_for(torch.device("cpu"), x.dtype)) == widens_first


def test_an_adapter_or_a_failed_recording_means_no_graphs(caplog):
    class Broken:
        def record(self, run):
            raise RuntimeError("operation not permitted when stream is capturing")

    target = DenseTarget(made := small(), "tiny", fixed=True)
    expected, oracle = oracle_for(target, request := Request([1, 2, 3], 6), 0.5)
    assert not target.record_graphs(Broken()) and "without CUDA graphs" in caplog.text
    assert tiny.run(target, EagerTreeProposer(oracle), request).tokens == expected.tokens
    peft.get_peft_model(made, peft.LoraConfig(target_modules=["q_proj"]))
    assert not DenseTarget(made, "tiny", fixed=True).record_graphs(Tape())


def test_the_gpu_benchmarks_checks_pass_on_the_stand_in(monkeypatch):
    def served(model):
        target = DenseTarget(model, "random", fixed=True)
        return target, target.record_graphs(Tape())

    monkeypatch.setattr(gpu, "served", served)
    shape = gpu.QWEN3_8B | gpu.TINY | {"head_dim": 8, "max_position_embeddings": 256}
    checks = dict(gpu.check_tokens(shape, "cpu"))
    assert len(checks) == 6 and all(checks.values()), checks


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_three_parts_compile_at_the_start_and_serve_all_layers_trees_and_lengths(name):
    torch.compiler.reset()
    made, counter = small(name), CompileCounter()
    eager, compiled = DenseTarget(made, name), DenseTarget(made, name, compiler=counter)
    assert counter.frame_count == 3
    for text in (tiny.tokens(40), tiny.tokens(270, 1), tiny.tokens(520, 2)):
        start = len(text) - 20
        ours, theirs = drafted_rows(compiled, text, start), plain_rows(eager, text, start)
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert counter.frame_count == 3
