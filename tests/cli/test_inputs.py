"""What a user gives to a command reaches the model."""

import json
import os
import sys

import pytest

from blockdraft.cli import documents

TOOLS = [{"type": "function", "function": {"name": "look_outside"}}]


@pytest.fixture
def generate(cli, folder):
    return lambda *more: cli("generate", "--model", folder, "--max-tokens", 2, *more)


@pytest.fixture
def pipe(monkeypatch):
    outlet, inlet = os.pipe()
    with open(outlet) as stdin, open(inlet, "wb", buffering=0) as writer:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_files_and_piped_text_go_before_the_question(generate, seen, pipe, encoding, tmp_path):
    (tmp_path / "a.md").write_bytes("Named\r\né\r\n".encode(encoding))
    pipe.write(f"Piped{os.linesep}é{os.linesep}".encode(encoding))
    pipe.close()
    assert generate("Why?", "--file", tmp_path / "a.md")[0] == 0
    assert "user\nNamed\né\n\nPiped\né\n\nWhy?<|end|>" in seen[0]


@pytest.mark.parametrize("arguments", [[], ["Why?"], ["Why?", "--file", "-"]])
def test_a_slow_pipe_is_awaited_with_a_notice(generate, seen, pipe, arguments, monkeypatch):
    def write_once_told(notice):
        pipe.write(b"Slow" * (f"< {os.devnull}" in notice))
        pipe.close()

    monkeypatch.setattr(documents, "_SECONDS_BEFORE_NOTICE", 0)
    monkeypatch.setattr(documents, "note", write_once_told)
    assert generate(*arguments)[0] == 0 and seen[0].count("Slow") == 1


@pytest.mark.skipif(os.name == "nt", reason="has no /dev/fd")
def test_prompts_may_come_from_standard_input(generate, seen, pipe):
    pipe.write(b"One\nTwo\n")
    pipe.close()
    assert generate("--prompts", f"/dev/fd/{sys.stdin.fileno()}")[0] == 0
    assert "user\nOne<|end|>" in seen[-2] and "user\nTwo<|end|>" in seen[-1]


@pytest.mark.parametrize("command", ["generate", "bench", "train"])
def test_a_rows_tools_reach_the_model(command, cli, train, folder, seen, tmp_path):
    rows = (json.dumps({"prompt": f"Cold in {n}?", "tools": TOOLS}) for n in range(40))
    (path := tmp_path / "tools.jsonl").write_text("\n".join(rows))
    if command == "train":
        status, _, _ = cli(*(path if "prompts.txt" in str(x) else x for x in train.arguments("a")))
    else:
        limit = ["--limit", 2] * (command == "bench")
        status, _, _ = cli(command, "--model", folder, "--prompts", path, "--max-tokens", 4, *limit)
    asked = [prompt for prompt in seen if "Cold in" in prompt]
    assert status == 0 and asked and all("look_outside" in prompt for prompt in asked)


def test_an_instruction_and_a_system_prompt_reach_every_row(generate, seen, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,system\nOne,\nTwo,Be kind\n")
    generate("Translate", "--prompts", tmp_path / "a.csv", "--system", "Be brief")
    assert "system\nBe brief<|end|><|start|>user\nTranslate\n\nOne<|end|>" in seen[-2]
    assert "system\nBe brief\n\nBe kind<|end|><|start|>user\nTranslate\n\nTwo<|end|>" in seen[-1]
    generate("Hi", "--system", "Be brief")
    assert "system\nBe brief<|end|><|start|>user\nHi<|end|>" in seen[-1]


def test_a_schema_is_given_as_text_or_as_a_file(generate, tmp_path):
    (tmp_path / "schema.json").write_text(schema := '{"enum": ["yes", "no"]}')
    for given in (schema, tmp_path / "schema.json"):
        assert json.loads(generate("Hi", "--json-schema", given, "--max-tokens", 30)[1]) in (
            "yes",
            "no",
        )
