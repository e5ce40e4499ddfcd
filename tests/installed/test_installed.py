"""Each command as a user runs it. These need no PyTorch, and test each wheel on its own system."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import pytest
from consoles import OWN_CONSOLE, press_ctrl_c
from numpy._core._multiarray_umath import __cpu_features__

from blockdraft import LLM, BlockdraftError, _kernels
from blockdraft.files import locked, stamp, write_text

RELEASED = Path(__file__).parents[1] / "training/released"
COMMAND = [sys.executable, "-m", "blockdraft"]
MODEL = ["--model", "mein Modell é 模型", "--threads", "1"]
SHORT = ["--max-tokens", "24"]
PROMPT = "Grüße, 世界 👋"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The working folder and the user's own, whose name no code page of Windows can spell."""
    (home := tmp_path / "Zoë 张").mkdir()
    monkeypatch.chdir(home)
    shutil.copytree(RELEASED / "model", MODEL[1])
    shutil.copytree(RELEASED / "dflash2", "its drafter")
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(home))
    for name in ("OLLAMA_MODELS", "BLOCKDRAFT_LM_STUDIO"):
        monkeypatch.setenv(name, str(home / "none"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    return home


@pytest.fixture
def llm():
    return LLM(MODEL[1], "none", threads=1)


def run(*arguments, piped=b"", status=0):
    done = subprocess.run([*COMMAND, *arguments], input=piped, capture_output=True, timeout=300)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


@contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *arguments], **pipes, **OWN_CONSOLE) as process:
        (watchdog := threading.Timer(300, process.kill)).start()
        try:
            process.stdin.close()
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def test_the_kernels_that_the_processor_can_run_are_found():
    needs = {"avx2": "AVX2", "avx512bw": "AVX512BW", "avx512": "AVX512VNNI", "neon": "ASIMDDP"}
    built = {os.environ.get("BLOCKDRAFT_KERNELS")} & needs.keys() or needs.keys()
    found = {kernels.name for kernels in _kernels.supported_kernels()}
    assert found & built == {name for name in built if __cpu_features__[needs[name]]}


def test_generate_reads_and_writes_utf_8_and_drafts_change_nothing(llm):
    expected = llm.generate(f"{PROMPT}\n\n{PROMPT}", max_tokens=24).text
    assert not expected.isascii()
    arguments = ["generate", *MODEL, *SHORT, "--drafter", "its drafter", "--threads", "3", PROMPT]
    assert run(*arguments, piped=PROMPT.encode())[0] == f"{expected}\n"


def test_chat_reads_a_pipe_as_powershell_writes_it(llm):
    expected = llm.generate(PROMPT, max_tokens=24).text
    piped = f"{PROMPT}\r\n".encode("utf-8-sig")
    assert run("chat", *MODEL, *SHORT, piped=piped)[0] == f"{expected}\n"


def test_a_chat_is_saved_and_goes_on_later():
    whole = run("chat", *MODEL, *SHORT, piped=f"{PROMPT}\n/save Zoë\nHi\n".encode())[0]
    rest = run("chat", *MODEL, *SHORT, piped="/load Zoë\nHi\n".encode())[0]
    assert rest.strip() and whole.endswith(rest)


def test_results_are_saved_and_continued(llm, home):
    prompts, arguments = [PROMPT, "Hi"], ["--prompts", "fragen ü.txt", "--out", "réponses.jsonl"]
    for count in (1, 2):
        Path(arguments[1]).write_bytes("\r\n".join(prompts[:count]).encode())
        run("generate", *MODEL, *SHORT, *arguments)
    texts = [json.loads(x)["text"] for x in Path(arguments[3]).read_bytes().splitlines()]
    assert texts == [llm.generate(prompt, max_tokens=24).text for prompt in prompts]
    assert not [*home.glob("*lock*")]


def test_a_missing_file_is_named_and_not_taken_for_a_repository(home):
    notes = run("generate", "--model", str(home / "lost.gguf"), "Hi", status=1)[1]
    assert home.name in notes and "does not exist" in notes


def test_list_shows_the_models_of_a_store(home):
    repository = home / "hub/models--someone--tiny"
    shutil.copytree(MODEL[1], repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    assert "someone/tiny" in run("list")[0]


def test_bench_compares_the_modes():
    Path("prompts.txt").write_text("Hi\nHello\n")
    modes = ["--drafter", "its drafter", "--also", "lookup"]
    table = run("bench", *MODEL, *SHORT, *modes, "--prompts", "prompts.txt")[0]
    assert "lookup" in table and "×" in table


def test_serve_answers_and_stops_at_ctrl_c(llm):
    with started("serve", *MODEL, "--port", "0") as server:
        found = (re.search(rb"http://127.0.0.1:\d+", line) for line in server.stderr)
        url = next(filter(None, found))[0].decode() + "/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 24}
        data = json.dumps(body | {"temperature": 0}).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            text = json.load(response)["choices"][0]["message"]["content"]
        press_ctrl_c(server)
        assert b"Traceback" not in server.stderr.read() and server.wait() in (0, 130)
    assert text == llm.generate(PROMPT, max_tokens=24).text


@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("closed pipe", 1)])
def test_an_interruption_ends_quietly(ending, status):
    Path("many.txt").write_text("Hi\n" * 2000)
    arguments = [*MODEL, *SHORT, "--drafter", "none", "--prompts", "many.txt"]
    with started("generate", *arguments) as process:
        notes = Future()
        threading.Thread(target=lambda: notes.set_result(process.stderr.readlines())).start()
        process.stdout.read(1)
        if ending == "Ctrl-C":
            press_ctrl_c(process)
            process.stdout.read()
        process.stdout.close()
        assert process.wait() == status
        assert [line for line in notes.result() if b"tokens/pass" not in line] == []


def test_a_lock_has_one_holder_and_leaves_nothing(home):
    with locked(home / "lock"), pytest.raises(BlockdraftError, match="busy"):
        locked(home / "lock", "busy").__enter__()
    assert not (home / "lock").exists()


def test_a_rewritten_file_is_noticed_even_with_its_old_size_and_time(home):
    (path := home / "file").write_text("old")
    before, status = stamp([path]), path.stat()
    time.sleep(0.05)  # Files' clocks tick slowly.
    assert stamp([path]) == before
    path.write_text("new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp([path]) != before


def test_a_file_is_replaced_though_another_program_has_it_open_for_a_moment(home):
    write_text(path := home / "file", "old")
    (closing := threading.Timer(0.2, os.close, [os.open(path, os.O_RDONLY)])).start()
    write_text(path, "new\n")
    closing.join()
    assert path.read_bytes() == b"new\n"
