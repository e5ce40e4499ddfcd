"""Time a batch with a shared instruction against the same rows answered one by one.

    python -m benchmarks.speed.batch PROMPTS [--rows 30] [--instruction TEXT]

It exits with status 1 if an answer differs.
"""

import argparse
import statistics
import sys
import time

from blockdraft import LLM
from blockdraft.api.loading import DEFAULT_MODEL
from blockdraft.text.prompts.reader import read_prompts

INSTRUCTION = (
    "You sort the messages that reach a help desk. Read the message below. First name its topic, "
    "which is one of programming, mathematics, science, writing, travel, health and other. Then "
    "say in one sentence what the sender wants. Last, give a short and polite reply that the desk "
    "could send. Do not invent facts, and do not repeat the message."
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--instruction", default=INSTRUCTION)
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    rows = read_prompts(options.prompts, options.rows).conversations
    prompts = [row.surrounded(options.instruction).messages for row in rows]
    llm, limit = LLM(options.model, threads=options.threads), {"max_tokens": options.tokens}
    llm.generate("Warm up.", **limit)
    ways = {
        "one by one": lambda: [llm.generate(prompt, **limit) for prompt in prompts],
        "as a batch": lambda: llm.generate_batch(prompts, **limit),
    }
    seconds, answers = {name: [] for name in ways}, {}
    for _ in range(options.repeats):
        for name, run in ways.items():
            started = time.perf_counter()
            answers[name] = run()
            seconds[name].append(time.perf_counter() - started)

    alone, together = answers.values()
    print(
        f"{len(together)} rows: {sum(x.prompt_tokens for x in together)} prompt tokens, "
        f"{sum(x.cached_tokens for x in together)} of them shared, "
        f"and {sum(len(x.token_ids) for x in together)} generated"
    )
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s")
    print(
        f"speed-up: {statistics.median(a / b for a, b in zip(*seconds.values(), strict=True)):.2f}×"
    )
    sys.exit([x.token_ids for x in alone] != [x.token_ids for x in together])


if __name__ == "__main__":
    main()
