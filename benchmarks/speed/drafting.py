"""`blockdraft bench` as one table, which for a GGUF file can include llama.cpp.

    python -m benchmarks.speed.drafting PROMPTS... --model MODEL [--llama-cpp BINARIES]

Other options go to `bench`. A mode's cell has its speed-up over plain decoding, and its τ.
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from benchmarks import tables
from benchmarks.rivals.llama_cpp import serving
from blockdraft.system import default_threads

TITLES = {
    "lookup": "Lookup alone",
    "drafter": "Drafter alone",
    "paper": "`--paper`",
    "default": "Default",
}


def print_table(report):
    sets, mean = report["sets"], report["mean"]
    modes, has_rival = [x for x in TITLES if x in mean["modes"]], "server" in mean["modes"]
    rival = ["llama.cpp, tokens/s", "Default over llama.cpp"] * has_rival
    tables.header("Set", "Plain, tokens/s", *map(TITLES.get, modes), *rival)
    ratios = []
    for name, summary in (sets | {"Mean": mean}).items():
        if not (plain := (own := summary["modes"])["plain"]["tokens_per_second"]):
            continue  # Every answer looped.
        cells = [f"{own[mode]['speedup']:.2f}× ({own[mode]['tau']:.2f})" for mode in modes]
        if has_rival:
            ratio = own["default"]["speedup"] / own["server"]["speedup"]
            ratios.append(fmean(ratios) if summary is mean else ratio)
            cells += [f"{own['server']['tokens_per_second']:.1f}", f"{ratios[-1]:.2f}×"]
        tables.row(name, f"{plain:.1f}", *cells)

    default = mean["modes"]["default"]
    different = sum(mean["modes"][mode]["different_outputs"] for mode in modes)
    print(f"\n{mean['left_out']} of {mean['prompts']} answers looped, and {different} differed.")
    if default["interval"]:
        print("The default's 95% interval is {:.2f}–{:.2f}.".format(*default["interval"]))
    shares = ", ".join(f"{part} {x:.1%}" for part, x in default["step_shares"].items())
    print(f"Its step, as shares of a plain step: {shares}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", required=True)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--flash-attention", default="auto")
    options, rest = parser.parse_known_args()
    command = [sys.executable, "-m", "blockdraft", "bench", "--json", "--model", options.model]
    command += [*(f"--prompts={file}" for file in options.prompts), *rest]
    with ExitStack() as stack:
        if options.llama_cpp:
            rival = [options.llama_cpp / "llama-server", "-m", options.model, "-np", 1, "-c", 2048]
            rival += ["-t", default_threads(), "-fa", options.flash_attention]
            command += ["--against", f"{stack.enter_context(serving(*rival))[0]}/v1"]
        print_table(json.loads(subprocess.check_output(command)))


if __name__ == "__main__":
    main()
