"""What quantising costs: KL divergence and top-1 agreement, each engine against its own 16 bits.

    python -m benchmarks.rivals.quality PROMPTS... --llama-cpp BINARIES [--model MODEL]

Both score the second half of each 512-token piece of one text, as llama-perplexity does.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.rivals.llama_cpp import quantized, write_gguf
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.engine.protocols import Segment
from blockdraft.engine.tree import Tree
from blockdraft.formats.hub import locate
from blockdraft.text.prompts.reader import read_prompts

PIECE, CHUNK = 512, 128


def log_probabilities(target, tokens):
    cache, rows = target.new_cache(PIECE), []
    for start in range(0, PIECE, CHUNK):
        tree, scored = Tree.chain(tokens[start : start + CHUNK]), CHUNK * (start >= PIECE // 2)
        rows.append(np.array(target.verify([Segment(cache, tree, scored)], ())[0].logits))
        cache.commit(range(CHUNK))
    logits = np.concatenate(rows)[:-1].astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pieces", type=int, default=8)
    options = parser.parse_args()
    rows = zip(*(read_prompts(file).prompts for file in options.prompts), strict=False)
    text = "\n\n".join(prompt[-1]["content"] for row in rows for prompt in row)

    exact, int8 = (
        Model.load(options.model, Placement("native", quantize=x)) for x in (None, "int8")
    )
    tokens, divergences, agreements = exact.tokenizer.encode_text(text), [], []
    for start in range(0, options.pieces * PIECE, PIECE):
        p, q = (log_probabilities(x.target, tokens[start : start + PIECE]) for x in (exact, int8))
        divergences.append((np.exp(p) * (p - q)).sum(axis=1))
        agreements.append(p.argmax(axis=1) == q.argmax(axis=1))
    print(f"int8: KL {np.mean(divergences):.6f}, same top token {100 * np.mean(agreements):.2f}%")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gguf(locate(options.model), folder / "F16.gguf")
        (folder / "text").write_text(text)
        command = [options.llama_cpp / "llama-perplexity", "-f", folder / "text", "--no-escape"]
        command += ["-c", PIECE, "--chunks", options.pieces, "-t", exact.target.runtime.threads]
        command += ["--kl-divergence-base", folder / "logits"]
        for kind in ("F16", "Q8_0", "Q4_0"):
            file = quantized(options.llama_cpp, folder / "F16.gguf", kind)
            arguments = [*command, "-m", file, *["--kl-divergence"] * (kind != "F16")]
            out = subprocess.run(list(map(str, arguments)), check=True, capture_output=True).stdout
            if found := re.search(r"(?s)Mean +KLD: +(\S+).*Same top p: +(\S+)", out.decode()):
                print(f"llama.cpp {kind}: KL {found[1]}, same top token {found[2]}%")


if __name__ == "__main__":
    main()
