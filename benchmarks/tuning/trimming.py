"""How much of some text a published drafter's head can guess, under a model's tokenizer.

    python -m benchmarks.tuning.trimming VOCABULARY.gguf... --prompts FILE...

Each prompt stands for a text, in the order written. llama.cpp's `models/ggml-vocab-*` will do.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import tables
from blockdraft.backends.native import draft_head
from blockdraft.drafters.rare import RareTokens, character_tokens
from blockdraft.evaluation.bench.suites import load_suites
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.text.tokenizer import Tokenizer

TOKENS_PER_STEP, PROMPT_TOKENS = 4, 32


def steps(tokens, is_rare, expected):
    """For each token after a prompt: whether it is rare, is unlisted, and gets the whole head."""
    rare = RareTokens(is_rare, lambda tokens: tokens[:, None], draft_head._RARE_TOKENS, expected)
    rare.note(tokens[:PROMPT_TOKENS])
    for start in range(PROMPT_TOKENS, len(tokens), TOKENS_PER_STEP):
        some, whole = (
            tokens[start : start + TOKENS_PER_STEP],
            not draft_head.TrimmedHead.serves(rare),
        )
        yield from ((is_rare[x], is_rare[x] and x not in rare.tokens, whole) for x in some)
        rare.note(some)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabularies", nargs="+", type=Path)
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=200)
    options = parser.parse_args()
    suites = load_suites(options.prompts, (), options.limit)
    columns = "Lowest ids miss", "With the text's", "With the whole head", "Which is used for"
    tables.header("Vocabulary", "Text", *columns)
    for path in options.vocabularies:
        tokenizer = Tokenizer.from_gguf(GgufFile(path))
        size = tokenizer.inner.get_vocab_size()
        is_rare = np.arange(size) >= size * draft_head._FREQUENT_SHARE
        expected = character_tokens(tokenizer)
        for suite in suites:
            texts = (tokenizer.encode_text(x.messages[-1]["content"]) for x in suite.conversations)
            flags = [x for text in texts for x in steps(text, is_rare, expected)]
            rare, unlisted, whole = np.array(flags).T
            shares = (f"{x.mean():.1%}" for x in (rare, unlisted, unlisted & ~whole, whole))
            tables.row(path.stem, suite.name, *shares)


if __name__ == "__main__":
    main()
