"""Check and time the PyTorch back end on random weights in Qwen3-8B's shape, without a network.

    python -m benchmarks.speed.gpu                          # Needs 24 GB on a CUDA device.
    python -m benchmarks.speed.gpu --device cpu --tiny      # Only tries the script out.

It exits with status 1 if a check fails.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks.speed.shapes import QWEN3_8B, draft_seconds, save_paper_drafter
from blockdraft.backends.pytorch.dense import DenseTarget
from blockdraft.backends.pytorch.drafter import TorchDrafter
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.drafting import ChainProposer
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.propose.speculation import TreeProposer
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling
from blockdraft.engine.tree import Tree
from blockdraft.evaluation.bench.machine import describe
from blockdraft.evaluation.bench.rows import pass_seconds

TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8}
PROMPT = list(range(10, 30)) * 2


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


def check(shape, device, compiler):
    """In float32 and four layers deep, where no near-tie should flip."""
    model, drafter = build(shape | {"num_hidden_layers": 4}, torch.float32, device)
    eager, compiled = DenseTarget(model, "random"), DenseTarget(model, "random", compiler=compiler)
    expected = model.generate(torch.tensor([PROMPT], device=device), max_new_tokens=24)[0].tolist()
    greedy, sampled = Sampling(), Sampling(0.8, top_k=50, top_p=0.9, seed=1)
    eager.chooses_on_device = False
    on_host, _ = decode(eager, None, sampled)
    eager.chooses_on_device = True
    results = {
        "plain equals transformers": decode(eager, None, greedy)[0] == expected,
        "trees equal plain": decode(eager, Planted(expected), greedy)[0] == expected,
        "compiled equals plain": decode(compiled, Planted(expected), greedy)[0] == expected,
        "device sampling equals the host's": decode(eager, ChainProposer(drafter), sampled)[0]
        == on_host,
    }
    if eager.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
        results["at most two waits a step"] = decode(eager, TreeProposer(drafter), sampled)[1] <= 2
        torch.cuda.set_sync_debug_mode("default")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    shape = QWEN3_8B | TINY | {"num_hidden_layers": 4} if options.tiny else QWEN3_8B
    compiler = "eager" if options.tiny else "inductor"

    results = check(shape, options.device, compiler)
    for name, passed in results.items():
        print(f"{'ok' if passed else 'FAILED'}: {name}", flush=True)

    torch.compiler.reset()
    model, drafter = build(shape, torch.bfloat16, options.device)
    eager = DenseTarget(model, "random")
    print(describe(eager))
    print(f"draft, eager: {draft_seconds(eager, drafter, repeats=30) * 1000:.2f} ms", flush=True)
    for name, target in (
        ("eager", eager),
        ("compiled", DenseTarget(model, "random", compiler=compiler)),
    ):
        # Medians leave out the passes that compile. The context stays within one bucket.
        for rows, seconds in pass_seconds(
            target, rows=(1, 16), repeats=30, taps=drafter.taps
        ).items():
            print(
                f"{'plain' if rows == 1 else 'verify 16'}, {name}: {seconds * 1000:.2f} ms",
                flush=True,
            )
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
