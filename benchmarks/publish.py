"""Run the benchmarks of docs/performance.md, and print each one's command and results.

    python -m benchmarks.publish PROMPTS... --ggufs FOLDER --llama-cpp BINARIES [--only NAME...]

The last of PROMPTS is the chat set. FOLDER holds MODEL-BF16.gguf and MODEL-Q4_K_M.gguf for
SmolLM3-3B and granite-4.0-350m, and SmolLM2-135M-Instruct-Q4_K_M.gguf. It takes 45 minutes on
two fast cores, and nothing else should run meanwhile.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

LARGE, SMALL = "{ggufs}/SmolLM3-3B", "{ggufs}/granite-4.0-350m"
MODEL, RIVAL = f"{LARGE}-Q4_K_M.gguf", "--llama-cpp {binaries}"
HEADLINE = "--flash-attention on --chart docs/speedups.svg"
QUALITY = "rivals.quality {{prompts}} --sixteen-bit {0}-BF16.gguf --gguf {0}-Q4_K_M.gguf {1}"
SECTIONS = {
    "speed-up": [f"speed.sources {{prompts}} --model {MODEL} {RIVAL} {HEADLINE}"],
    "plain": [f"rivals.decoding {MODEL} {RIVAL} --prompt-tokens 512 4000", f"speed.launch {MODEL}"],
    "rows": [f"speed.roofline {MODEL} --contexts 200 6000"],
    "serving": [
        "speed.server {prompts} --only load --tokens 64 --clients 1 2 4 8",
        f"speed.restart {MODEL}",
        f"speed.library {{ggufs}}/SmolLM2-135M-Instruct-Q4_K_M.gguf {SMALL}-Q4_K_M.gguf {{chat}}",
    ],
    "families": ["speed.heads", "speed.useless Qwen3.5-4B"],
    "quality": [
        QUALITY.format(LARGE, RIVAL) + " --quantize int8 w8a8 int4",
        QUALITY.format(SMALL, RIVAL),
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--ggufs", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    paths = {"ggufs": options.ggufs, "binaries": options.llama_cpp, "chat": options.prompts[-1]}
    values = {name: shlex.quote(str(path)) for name, path in paths.items()}
    values |= {"prompts": shlex.join(options.prompts)}
    for name in options.only:
        print(f"## {name}\n")
        for template in SECTIONS[name]:
            command = "-m benchmarks." + template.format_map(values)
            print(f"`python {command}`\n", flush=True)
            subprocess.run([sys.executable, *shlex.split(command)], check=True)
            print()


if __name__ == "__main__":
    main()
