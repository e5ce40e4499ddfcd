import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import tiny
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from blockdraft import LLM
from blockdraft.engine.request import Job
from blockdraft.system import user_folder

RELEASED = Path(__file__).parent / "released"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(cli, folder, monkeypatch):
    def run(stdin, *more, limit=("--max-tokens", 4), status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        ended, run.printed, notes = cli("chat", "--model", folder, "--threads", 1, *limit, *more)
        assert ended == status, notes
        return notes

    return run


@pytest.fixture
def script(model, monkeypatch):
    """Makes the model write this text, in every answer."""

    def give(text):
        def choose(job, output, row):
            output.logits[row][tokens[len(job.output)]] = 1e9
            return choose_freely(job, output._replace(choose=None), row)

        tokens = [*model.tokenizer.encode_text(text), tiny.EOS]
        monkeypatch.setattr(Job, "choose", choose)

    choose_freely = Job.choose
    return give


def test_history_lasts_until_it_is_cleared(chat, seen):
    notes = chat("Hi\n\n/etc/hosts\n" + "x" * 600 + "\nAgain\n/help\n/clear\nHi\n/bye\nUnread\n")
    assert [prompt.count("user\n") for prompt in seen] == [1, 2, 3, 1] and seen[0] == seen[3]
    assert notes.count("error: ") == 1 and "/file PATH" in notes and "forgotten" not in notes


def test_a_file_goes_with_the_next_message(chat, seen, tmp_path):
    (tmp_path / "my notes.md").write_text("Line 1\nLine 2\n")
    notes = chat(f"/file\n/file nowhere\n/file '{tmp_path}/my notes.md'\nWhy?\nHow?\n")
    assert "user\nLine 1\nLine 2\n\nWhy?<|end|>" in seen[0] and seen[1].count("Line 1") == 1
    assert notes.count("error: ") == 2


def test_a_full_context_drops_the_oldest_turns(chat, seen):
    notes = chat("".join(f"Turn {n} {'x' * 80}\n" for n in range(9)), "--system", "Be brief")
    assert len(seen) == 9 and "oldest turns are forgotten" in notes and "error" not in notes
    assert "Be brief" in seen[8] and "Turn 7" in seen[8] and "Turn 0" not in seen[8]


@pytest.mark.skipif("sys.platform == 'win32'", reason="needs a real console")
def test_at_a_terminal_a_paste_is_one_turn(chat, seen):
    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\x1b[200~One\rTwo\r\x1b[201~\rUnsent\x03Three\x1b\rFour\r\x04")
        chat(Terminal())
    assert len(seen) == 2 and "user\nOne\nTwo\n<|end|>" in seen[0]
    assert "user\nThree\nFour<|end|>" in seen[1] and "Unsent" not in seen[1]


def test_an_unknown_command_is_not_sent(chat, seen):
    notes = chat("/sve it\n/set\n/set verbose\n/clear all\n/\n/save\n /no_think\n// Why?\n")
    assert notes.count("error: ") == 6 and len(seen) == 2
    assert "user\n /no_think<|end|>" in seen[0] and "user\n// Why?<|end|>" in seen[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--thinking", "--chat-template", "{{ messages }}"], "no switch for thinking"),
        (["--system", "x" * 600], "shorten it"),
        (["--show-drafts", "--drafter", "none"], "--show-drafts"),
        (["--max-tokens", 0], "max_tokens"),
    ],
)
def test_a_flag_that_cannot_work_fails_at_the_start(chat, flags, cause):
    notes = chat("", *flags, status=1)
    assert cause in notes and "/help" not in notes


def test_a_model_without_a_template_continues_each_message(chat, folder, seen, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    notes = chat("One\nTwo\n", "--model", base)
    assert seen == ["One", "Two"] and "error" not in notes and "forgotten" not in notes
    assert "--chat-template" in chat("", "--model", base, "--system", "Be brief", status=1)


def test_an_answer_runs_to_its_end(chat, script, monkeypatch):
    monkeypatch.setattr("blockdraft.api.options.DEFAULT_MAX_TOKENS", 9)
    script(text := "Round and round. " * 9)
    notes = chat("Hi\n", limit=())
    assert chat.printed == text + "\n" and "cut" not in notes
    assert "cut short by the length limit (--max-tokens sets it)" in chat("Hi\n")
    assert "cut short by the full context" in chat("x" * 450 + "\n", limit=())


def test_the_last_line_counts_the_passes_saved(chat, script, monkeypatch):
    script("Round and round. " * 9)
    chunks, stream = [], LLM.stream
    counted = lambda *given, **named: (chunks.append(x) or x for x in stream(*given, **named))  # noqa: E731
    monkeypatch.setattr(LLM, "stream", counted)
    notes = chat("Hi\n", limit=())
    assert len(chunks) < 154 and f"the model ran {len(chunks)} times instead of 154" in notes
    assert "draft tokens" not in chat("Hi\n", "--drafter", "none")


@pytest.mark.parametrize(("opener", "flag"), [("<think>", "--no-thinking"), ("", "--thinking")])
def test_thinking_is_dimmed_and_is_no_part_of_the_answer(
    chat, script, seen, opener, flag, monkeypatch
):
    script(f"{opener}\nH\x1b\n</think>\n\nYes")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    chat("Hi\nSo?\n", flag, limit=())
    assert chat.printed == "Yes\n" * 2 and "assistant\nYes<|end|>" in seen[1]
    assert "\x1b[2mH\x1b[0m\x1b[2m\\x1b\x1b[0m\n\n" in terminal.getvalue()
    assert "think>" not in terminal.getvalue()


def test_thinking_is_switched_where_the_model_can(chat, seen):
    chat("A\n/set think\nB\n/set nothink\nC\n")
    assert [prompt.endswith("<think>") for prompt in seen] == [False, True, False]
    notes = chat("/set think\nD\n", "--chat-template", "{{ messages }}")
    assert notes.count("error: ") == 1 and len(seen) == 4


def test_a_long_prompt_shows_its_progress(chat, monkeypatch):
    monkeypatch.setattr("blockdraft.cli.terminal._LOG_INTERVAL", 0)
    assert " of 468 tokens" in chat("x" * 450 + "\n") and "read " not in chat("Hi\n")


def test_a_saved_chat_goes_on_as_if_it_had_not_ended(chat, seen):
    chat("Één\n/save work\nTwo\n/save work\nThree\n", "--system", "Be brief")
    notes = chat("/load\nOther\n/load work\nThree\n")
    assert seen[-1] == seen[2] and "saved chats: work" in notes and "user: Two" in notes
    (path,) = (user_folder("data") / "chats").iterdir()
    assert os.name == "nt" or (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 == 0


def test_turns_that_the_model_forgot_are_saved(chat, seen, tmp_path):
    turns = "".join(f"Turn {n} {'x' * 80}\n" for n in range(9))
    chat(f"{turns}/save {tmp_path}/a.json\n/load {tmp_path}/a.json\nMore\n")
    assert len(json.loads((tmp_path / "a.json").read_bytes())["messages"]) == 18
    assert "Turn 8" in seen[-1] and "Turn 0" not in seen[-1]


def test_saving_replaces_nothing_else(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("Mine")
    chat("One\nTwo\n/save a.json\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    notes = chat("One\n/save a.json\n/save notes.txt\n/save .\n/save no/a.json\n")
    assert notes.count("holds something else") == 3 and "cannot write" in notes
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_a_chat_of_the_first_format_opens(chat, seen):
    chat(f"/load {RELEASED}/chat.json\nMore\n")
    turns = ["system\nBe brief", "user\nÇa va?", "assistant\nOui.", "user\nMore"]
    assert seen[0].startswith("".join(f"<|start|>{turn}<|end|>" for turn in turns))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "later release"),
        ({"format": None}, "not a saved chat"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "in turn"),
        ({"messages": [{"role": "system", "content": 1}]}, "in turn"),
    ],
)
def test_a_chat_that_cannot_be_loaded_changes_nothing(chat, seen, tmp_path, change, cause):
    saved = json.loads((RELEASED / "chat.json").read_bytes())
    (tmp_path / "a.json").write_text(json.dumps(saved | change))
    notes = chat(f"One\n/load {tmp_path}/a.json\n/load absent\nTwo\n")
    assert cause in notes and "no saved chat absent" in notes and "One" in seen[1]
