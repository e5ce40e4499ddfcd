"""Seconds from launch to the first token, and peak memory, for a first launch and a later one.

python -m benchmarks.speed.launch MODEL [OPTIONS OF generate...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time


def launch(arguments, cache):
    command = [sys.executable, "-m", "blockdraft", "generate", "--json", "--max-tokens", "1"]
    command += ["--raw", "Hello", "--model", *arguments]
    started = time.perf_counter()
    process = subprocess.Popen(
        command,
        env=os.environ | {"BLOCKDRAFT_CACHE": cache},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    answer = json.loads(process.stdout.readline())
    seconds = time.perf_counter() - started - answer["prefill_seconds"]
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{seconds:.1f} s beside the prompt, and at most {peak / 1e6:.0f} MB"


def main():
    with tempfile.TemporaryDirectory() as cache:
        for which in ("first", "second"):
            print(f"{which} launch: {launch(sys.argv[1:], cache)}", flush=True)


if __name__ == "__main__":
    main()
