"""Run the benchmarks of docs/performance.md, and print each one's command and results.

    python -m benchmarks.publish PROMPTS... --ggufs FOLDER --llama-cpp BINARIES [--only NAME...]

The last of PROMPTS is the chat set. FOLDER holds SmolLM3-3B-TYPE.gguf for BF16, Q8_0, Q4_K_M
and Q4_0. It takes half an hour on two fast cores, and nothing else should run meanwhile.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

LARGE, SMALL = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2"
BUNDLED = "--drafter src/blockdraft/drafters/bundled/SmolLM3-3B"
RIVAL = "--llama-cpp {binaries}"
DRAFTING = "speed.drafting {prompts} --max-tokens 192 --also lookup --model"
FEW_PROMPTS = "speed.drafting {prompts} --max-tokens 192 --limit 2 --model {Q4_K_M} " + BUNDLED
SHORT = "--prompt-tokens 16 512"
SECTIONS = {
    "drafting": [f"{DRAFTING} {{Q4_K_M}} --limit {{limit}} --no-thinking {BUNDLED} {RIVAL}"],
    "sources": ["speed.sources {prompts} --model {Q4_K_M} --limit {limit}"],
    "conditions": [f"{FEW_PROMPTS} --thinking", f"{FEW_PROMPTS} --no-thinking --temperature 0.6"],
    "small": [
        f"{DRAFTING} {SMALL}-135M-Instruct --limit 8",
        f"{DRAFTING} {SMALL}-360M-Instruct --limit 3",
    ],
    "plain": [
        f"rivals.decoding {{Q4_K_M}} {RIVAL}",
        f"rivals.decoding {{Q4_0}} {RIVAL}",
        f"rivals.decoding {{Q8_0}} {RIVAL} --model {LARGE} --quantize int8 {SHORT}",
        f"rivals.decoding {{Q8_0}} {RIVAL} --model {LARGE} --quantize w8a8 {SHORT}",
    ],
    "rows": ["speed.roofline {Q4_0} {Q4_K_M} --balance"],
    "launch": [
        "speed.launch {Q4_K_M}",
        f"speed.launch {LARGE} --quantize int8",
        f"speed.launch {LARGE} --quantize int4",
    ],
    "quality": [
        f"rivals.quality {{prompts}} --model {LARGE} --pieces 2 --gguf {{Q4_K_M}} {{Q4_0}} "
        f"--sixteen-bit {{BF16}} {RIVAL}"
    ],
    "agent": ["speed.agent {Q4_K_M} --llama-server {binaries}/llama-server"],
    "serving": ["speed.server {prompts} --only load turn --tokens 64", "speed.batch {chat}"],
    "families": [f"speed.families {RIVAL}", "speed.published", "speed.useless"],
    "training": ["speed.training"],
    "cheapening": ["tuning.cheapening {prompts}"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--ggufs", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--limit", type=int, default=6, help="of the first table's prompts a set")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    paths = {x: options.ggufs / f"SmolLM3-3B-{x}.gguf" for x in ("BF16", "Q8_0", "Q4_K_M", "Q4_0")}
    paths |= {"binaries": options.llama_cpp, "chat": options.prompts[-1]}
    values = {name: shlex.quote(str(path)) for name, path in paths.items()}
    values |= {"prompts": shlex.join(options.prompts), "limit": options.limit}
    for name in options.only:
        print(f"## {name}\n")
        for template in SECTIONS[name]:
            command = "-m benchmarks." + template.format_map(values)
            print(f"`python {command}`\n", flush=True)
            subprocess.run([sys.executable, *shlex.split(command)], check=True)
            print()


if __name__ == "__main__":
    main()
