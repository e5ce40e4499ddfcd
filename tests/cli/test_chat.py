import io
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input


@pytest.fixture
def chat(cli, folder, monkeypatch):
    def run(stdin, *more):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        status, _, notes = cli("chat", "--model", folder, "--max-tokens", 4, *more)
        assert status == 0
        return notes

    return run


def test_history_lasts_until_it_is_cleared(chat, seen):
    notes = chat("Hi\n\n/no_think\n" + "x" * 600 + "\nAgain\n/help\n/clear\nHi\n/bye\nUnread\n")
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


def test_at_a_terminal_a_paste_is_one_turn(chat, seen):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\x1b[200~One\rTwo\r\x1b[201~\rUnsent\x03Three\x1b\rFour\r\x04")
        chat(Terminal())
    assert len(seen) == 2 and "user\nOne\nTwo\n<|end|>" in seen[0]
    assert "user\nThree\nFour<|end|>" in seen[1] and "Unsent" not in seen[1]
