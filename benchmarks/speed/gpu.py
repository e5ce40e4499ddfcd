"""Check and time the PyTorch back end on random weights in Qwen3-8B's shape, without a network.

    python -m benchmarks.speed.gpu                          # Needs 32 GB on a CUDA device.
    python -m benchmarks.speed.gpu --device cpu --tiny      # Only tries the script out.

The authors' `dflash` package is timed on the same weights. It exits with status 1 if a check fails.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import dflash.model
import numpy as np
import torch
import transformers
from torch.utils.benchmark import Timer

from benchmarks import tables
from benchmarks.rivals import authors
from benchmarks.speed.shapes import QWEN3_8B, paper_config, save_paper_drafter, save_relay_drafter
from blockdraft.backends.pytorch.dense.drafter import GraphedRelay, graphed
from blockdraft.backends.pytorch.dense.graphs import Recorder
from blockdraft.backends.pytorch.dense.target import DenseTarget
from blockdraft.backends.pytorch.drafter import TorchDrafter, TorchRelay
from blockdraft.backends.pytorch.loading import checked_device
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.engine.propose.speculation import TreeProposer, free_sources
from blockdraft.engine.protocols import Segment
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling
from blockdraft.engine.tree import Tree
from blockdraft.errors import BlockdraftError
from blockdraft.evaluation.bench.machine import describe

TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8}
PROMPT = list(range(10, 30)) * 2
CONTEXTS = (200, 8000)


def build(shape, dtype, device):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with tempfile.TemporaryDirectory() as folder:
        save_paper_drafter(Path(folder), shape)
        return model, TorchDrafter(DrafterCheckpoint(Path(folder)), DenseTarget(model, "random"))


class Planted(Proposer):
    """Puts the right tokens behind wrong siblings, so that forked paths are accepted and kept."""

    def __init__(self, tokens):
        super().__init__()
        self._tokens = tokens

    def propose(self, jobs, max_rows):
        (job,), node = jobs, 0
        tree = Tree(job.tokens[-1])
        for token in self._tokens[len(job.tokens) :][:3]:
            tree.add(node, token ^ 1)
            node = tree.add(node, token)
        return [tree]


def decode(target, proposer, sampling):
    """The tokens, and the most times that a decoding step waited for a CUDA device."""
    engine, waits = Engine(target, proposer), [0]
    job = engine.submit(Request(PROMPT, 24, sampling))
    while engine.jobs:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.step()
        waits.append(sum("synchroniz" in str(warning.message) for warning in caught))
    if job.error:
        raise job.error
    return job.tokens, max(waits)


def served(model):
    """The target as users of a CUDA device get it, and whether it has its graphs."""
    target = DenseTarget(model, "random", fixed=True)
    return target, target.device.type != "cuda" or target.record_graphs(Recorder(target.device))


def guessed_logits(target, drafter):
    """Wrong guesses change no token, so only the drafter's own output shows a fault in it."""
    segment = Segment(target.new_cache(0), Tree.chain(PROMPT), 0)
    features = target.verify([segment], drafter.taps)[0].features(list(range(len(PROMPT))))
    context, logits = drafter.new_context(), []
    for token, chunk in enumerate(features.split(9)):
        drafter.extend(context, [chunk])
        (draft,) = drafter.draft([context], [[token] * 9])
        logits += [draft.candidates([token] * depth)[1] for depth in (1, draft.depth)]
    return np.array(logits)


def relays(target):
    with tempfile.TemporaryDirectory() as folder:
        save_relay_drafter(Path(folder), target.identity)
        return [kind(DrafterCheckpoint(folder), target) for kind in (GraphedRelay, TorchRelay)]


def check_tokens(shape, device):
    """In float32 and four layers deep, where no near-tie should flip."""
    model, drafter = build(shape | {"num_hidden_layers": 4}, torch.float32, device)
    target, _ = served(model)
    eager_drafter, drafter = drafter, graphed(drafter, target)
    expected = model.generate(torch.tensor([PROMPT], device=device), max_new_tokens=24)[0].tolist()
    greedy, sampled = Sampling(), Sampling(0.8, top_k=50, top_p=0.9, seed=1)
    target.chooses_on_device = False
    on_host, _ = decode(target, None, sampled)
    target.chooses_on_device = True
    yield "plain equals transformers", decode(target, None, greedy)[0] == expected
    yield "trees equal plain", decode(target, Planted(expected), greedy)[0] == expected
    on_device, _ = decode(target, ChainProposer(drafter), sampled)
    yield "device sampling equals the host's", on_device == on_host
    if target.recorder:
        guesses = (guessed_logits(target, x) for x in (drafter, eager_drafter))
        yield "the drafter's graph guesses as the drafter does", np.allclose(*guesses, atol=1e-2)
        guesses = (guessed_logits(target, x) for x in relays(target))
        yield "a relay's graphs guess as the relay does", np.allclose(*guesses, atol=1e-2)
        graphed(eager_drafter, target)
        torch.cuda.empty_cache()
        yield "the graphs outlive a dropped drafter", decode(target, None, greedy)[0] == expected
    if target.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
        _, waits = decode(target, TreeProposer([*free_sources(), BlockSource(drafter)]), sampled)
        torch.cuda.set_sync_debug_mode("default")
        yield "one or two waits a step", 1 <= waits <= 2


def has_same_bits(target):
    """A text's logits a row at a time, and behind wrong siblings, across the end of a bucket."""
    text, known = list(range(10, 290)), 226

    def logits(depth):
        cache, rows = target.new_cache(0), []
        target.verify([Segment(cache, Tree.chain(text[:known]), 0)], ())
        cache.commit(range(known))
        while cache.length < len(text):
            tree, path = Tree(text[cache.length]), [0]
            for token in text[cache.length + 1 :][:depth]:
                tree.add(path[-1], token ^ 1)
                path.append(tree.add(path[-1], token))
            (output,) = target.verify([Segment(cache, tree, len(tree))], ())
            rows += [output.logits[node] for node in path]
            cache.commit(path)
        return np.array(rows)

    return np.array_equal(logits(0), logits(11))


def step_seconds(target, proposer, prompt):
    """The median of whole steps: drafting, the pass, accepting and committing."""
    engine, times = Engine(target, proposer), []
    job = engine.submit(Request(prompt, 40))
    while job.prefilling:
        engine.step()
    while engine.jobs:
        started = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - started)
    if job.error:
        raise job.error
    return statistics.median(times)


def authors_seconds(model, shape, prompt):
    """Their plain and drafted steps. Only a second run counts, when cuDNN has made its plans."""
    config = transformers.Qwen3Config(**paper_config(shape))
    with torch.device(model.device):
        drafter = dflash.model.DFlashDraftModel(config).to(model.dtype).eval()
    if model.device.type != "cuda":
        dflash.model._cuda_time = time.perf_counter
    for block_size in (1, config.block_size):
        for _ in range(2):
            _, lengths, seconds = authors.theirs(drafter, model, block_size, Request(prompt, 20))
        yield seconds / len(lengths)


def bandwidth(model):
    """Bytes a second that the device moves when it copies a large tensor."""
    source = model.get_output_embeddings().weight.detach()
    copy = torch.empty_like(source)
    timer = Timer("copy.copy_(source)", globals={"copy": copy, "source": source})
    return 2 * source.nbytes / timer.blocked_autorange().median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    shape = QWEN3_8B | TINY | {"num_hidden_layers": 4} if options.tiny else QWEN3_8B
    failures = []
    try:
        checked_device(options.device)
    except BlockdraftError as error:
        parser.error(str(error))

    def report(name, passed):
        print(f"{'ok' if passed else 'FAILED'}: {name}", flush=True)
        failures.extend([name] * (not passed))

    for result in check_tokens(shape, options.device):
        report(*result)
    model, eager_drafter = build(shape, torch.bfloat16, options.device)
    target, has_graphs = served(model)
    drafter = graphed(eager_drafter, target)
    if target.device.type == "cuda":
        report("the step is recorded as graphs", has_graphs and drafter is not eager_drafter)
    report("the same bits drafted or plain, in bfloat16", has_same_bits(target))

    weights = sum(x.nbytes for name, x in model.named_parameters() if "embed_tokens" not in name)
    copied, proposer = bandwidth(model), ChainProposer(drafter)
    print(f"\n{describe(target)}; a copy moves {copied / 1e9:.0f} GB/s\n")
    tables.header("Engine", "Context", "Plain step", "Bandwidth used", "Drafted step", "Ratio")
    for context in CONTEXTS[:1] if options.tiny else CONTEXTS:
        prompt, read = PROMPT * (context // len(PROMPT)), weights + target.cache_bytes(context)
        ours = [step_seconds(target, x, prompt) for x in (None, proposer)]
        theirs = authors_seconds(model, shape, prompt)
        for name, (plain, drafted) in (("blockdraft", ours), ("The authors' package", theirs)):
            cells = f"{plain * 1000:.1f} ms", f"{read / plain / copied:.0%}"
            tables.row(name, context, *cells, f"{drafted * 1000:.1f} ms", f"{drafted / plain:.2f}×")
    print()
    report("the drafter ran in every step that was timed", proposer.drafter is not None)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
