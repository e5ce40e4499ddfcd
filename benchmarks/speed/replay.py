"""τ of a draft model with lookup on another model's recorded answers. That model is not needed.

    python -m benchmarks.speed.replay FILE.jsonl --vocabulary VOCAB.gguf --drafter NAME --rows N

Each line of FILE has `messages`, the last of which is the answer. VOCAB is a GGUF file with that
model's tokenizer. A pass has N rows, the anchor's included, and drafting is taken to be free.
"""

import argparse
import json
import sys
from itertools import islice
from pathlib import Path

from benchmarks.replaying import FreeRows, Replay, replay
from blockdraft.api.drafting import load_draft_model
from blockdraft.api.loading import DEFAULT_MODEL
from blockdraft.backends.native.runtime import Runtime
from blockdraft.engine.request import Request
from blockdraft.errors import BlockdraftError
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.text.sources.gguf import read_gguf
from blockdraft.text.tokenizer import Tokenizer

ANSWER_TOKENS = 256
# For a vocabulary that comes without one. A draft model reads the turns in its own.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def read_vocabulary(path):
    parts = read_gguf(GgufFile(path))
    return Tokenizer(parts._replace(templates=parts.templates or {"default": TEMPLATE}))


def recordings(path, tokenizer):
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n")):
        *asked, last = json.loads(line)["messages"]
        prompt, answer = tokenizer.encode(asked), tokenizer.encode_text(last["content"])
        if len(answer := answer[:ANSWER_TOKENS]) > 1:
            yield Replay(prompt + answer), Request(prompt, len(answer))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--vocabulary", type=Path, required=True)
    parser.add_argument("--drafter", default=DEFAULT_MODEL, help="a draft model, or lookup")
    parser.add_argument("--rows", type=int, default=5, choices=range(1, 65), metavar="N")
    parser.add_argument("--limit", type=int, help="of the answers")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    tokenizer, models = read_vocabulary(options.vocabulary), []
    if options.drafter != "lookup":
        size, runtime = tokenizer.inner.get_vocab_size(), Runtime(options.threads)
        models.append(load_draft_model(options.drafter, runtime, tokenizer, size))
    if not (recorded := list(islice(recordings(options.answers, tokenizer), options.limit))):
        raise BlockdraftError(f"{options.answers} gives no answer to replay; choose another file")
    tau = replay(FreeRows(models, options.rows), recorded)
    print(json.dumps({"tau": round(tau, 3)}) if options.json else f"τ {tau:.2f}")


if __name__ == "__main__":
    try:
        main()
    except (BlockdraftError, OSError) as error:
        sys.exit(f"error: {error}")
