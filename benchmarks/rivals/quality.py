"""What quantising costs: KL divergence and top-1 agreement, each engine against its own 16 bits.

    python -m benchmarks.rivals.quality PROMPTS... --model MODEL --gguf FILE... \\
        --llama-cpp BINARIES --sixteen-bit FILE

Both score the second half of each 512-token piece of one text, as llama-perplexity does.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import tables
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.backends.native.precision import QUANTIZATIONS
from blockdraft.engine.protocols import Segment
from blockdraft.engine.tree import Tree
from blockdraft.system import default_threads
from blockdraft.text.prompts.reader import read_prompts

PIECE, CHUNK = 512, 128


def log_probabilities(target, tokens):
    cache, rows = target.new_cache(PIECE), []
    for start in range(0, PIECE, CHUNK):
        tree, scored = Tree.chain(tokens[start : start + CHUNK]), CHUNK * (start >= PIECE // 2)
        rows.append(np.array(target.verify([Segment(cache, tree, scored)], ())[0].logits))
        cache.commit(range(CHUNK))
    logits = np.concatenate(rows)[:-1]
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(target, pieces, exact):
    divergences, agreements = [], []
    for piece, p in zip(pieces, exact, strict=True):
        q = log_probabilities(target, piece)
        divergences.append((np.exp(p) * (p - q)).sum(axis=1))
        agreements.append(p.argmax(axis=1) == q.argmax(axis=1))
    size = target.precision.packed_bytes(target.checkpoint, target.runtime)
    return f"{np.mean(divergences):.4f}", f"{np.mean(agreements):.1%}", f"{size / 1e6:.0f}"


def theirs(options, text):
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "text")).write_text(text)
        command = [options.llama_cpp / "llama-perplexity", "-f", path, "--no-escape", "-c", PIECE]
        command += ["--chunks", options.pieces, "-t", default_threads()]
        command += ["--kl-divergence-base", Path(name, "logits")]

        def run(*more):
            return subprocess.check_output(map(str, [*command, *more]), stderr=subprocess.STDOUT)

        run("-m", options.sixteen_bit)
        for file in options.gguf:
            report = run("-m", file, "--kl-divergence").decode()
            found = re.search(r"(?s)Mean +KLD: +(\S+).*Same top p: +(\S+)", report)
            divergence, agreement, size = *map(float, found.groups()), file.stat().st_size / 1e6
            tables.row(
                "llama.cpp", file.name, f"{divergence:.4f}", f"{agreement:.1f}%", f"{size:.0f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", nargs="*", default=QUANTIZATIONS)
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="quantised files")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--sixteen-bit", type=Path, help="the model as an F16 or BF16 GGUF")
    parser.add_argument("--pieces", type=int, default=8)
    options = parser.parse_args()
    rows = zip(*(read_prompts(file).prompts for file in options.prompts), strict=False)
    text = "\n\n".join(prompt[-1]["content"] for row in rows for prompt in row)

    model = Model.load(options.model, Placement("native"))
    tokens = model.tokenizer.encode_text(text)
    pieces = [tokens[index * PIECE :][:PIECE] for index in range(options.pieces)]
    exact = [log_probabilities(model.target, piece) for piece in pieces]
    variants = {kind: (options.model, kind) for kind in options.quantize}
    variants |= {file.name: (file, None) for file in options.gguf}
    tables.header("Engine", "Weights", "KL divergence", "Same top token", "MB")
    for label, (name, quantize) in variants.items():
        model = Model.load(name, Placement("native", quantize=quantize))
        tables.row("blockdraft", label, *compare(model.target, pieces, exact))
    if options.llama_cpp:
        theirs(options, text)


if __name__ == "__main__":
    main()
