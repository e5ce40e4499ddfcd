"""A chat template that is given in place of the model's."""

import json
import os
import shlex
import shutil

import pytest
import tiny
from ggufs import save_gguf

from blockdraft import LLM, BlockdraftError

TEMPLATE = "{% for m in messages %}\né{{ m.content }}\n{% endfor %}\n"
LENGTH = len("éHi\n".encode())
SAVED = {
    "plain": TEMPLATE.encode(),
    "by Notepad": TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": TEMPLATE.replace("\n", "\r\n").encode("utf-16"),
    "in a config": json.dumps({"chat_template": TEMPLATE}).encode(),
    "among others": json.dumps(
        {
            "chat_template": [
                {"name": x, "template": TEMPLATE * len(x[6:])} for x in ("a", "default")
            ]
        }
    ).encode(),
}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "own.jinja").write_text(TEMPLATE)
    return path


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(folder, file, how):
    file.write_bytes(SAVED[how])
    assert LLM(folder, "none", chat_template=file, threads=1).count_tokens("Hi") == LENGTH


def test_it_replaces_every_template_of_any_kind_of_model(reference, folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "broken")
    (broken / "chat_template.jinja").write_bytes(b"\xff{% if")
    own = {"tokenizer.chat_template": 7, "tokenizer.chat_template.tool_use": "{% if"}
    gguf = save_gguf(tmp_path / "m", reference, metadata=own)
    for model, tokenizer in ((broken, None), (gguf, None), (reference, tiny.tokenizer())):
        llm = LLM(model, "none", tokenizer=tokenizer, chat_template=TEMPLATE, threads=1)
        assert llm.count_tokens("Hi") == LENGTH < llm.count_tokens("Hi", tools=[{"name": "f"}])


REFUSALS = {
    "cannot read .*own.jinja": None,
    "own.jinja is broken": "{% for m in messages %}",
    "is a Go template": "{{- range .Messages }}{{ .Content }}{{ end }}",
    "has no Jinja template": "",
    "own.jinja has no Jinja": json.dumps({"chat_template": TEMPLATE})[:-1],
    "no Jinja template that reads": json.dumps({"eos_token": "{{ messages }}"}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_file_is_named_before_the_model_is_looked_for(message, tmp_path):
    if (text := REFUSALS[message]) is not None:
        (tmp_path / "own.jinja").write_text(text)
    with pytest.raises(BlockdraftError, match=message):
        LLM(tmp_path / "no model", chat_template=tmp_path / "own.jinja")


def test_saved_answers_belong_to_the_templates_text(cli, folder, file, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("Hi\n")
    command = "generate", "--model", folder, "--threads=1", "--max-tokens=2", "--prompts", rows
    command += "--out", (out := tmp_path / "out.jsonl")
    assert cli(*command, "--chat-template", file)[0] == 0
    assert json.loads(out.read_text())["prompt_tokens"] == LENGTH
    assert cli(*command, "--chat-template", shutil.copy(file, tmp_path / "moved"))[0] == 0
    file.write_text("A" + TEMPLATE)
    for flags in ([], ["--chat-template", file]):
        assert "another prompt, model or setting" in cli(*command, *flags)[2]


def test_a_drafter_is_trained_for_the_template(cli, train, file):
    status, command, _ = train("run", "--threads=1", "--chat-template", file)
    _, *arguments = shlex.split(command, posix=os.name != "nt")
    assert status == 0 and str(file) in arguments
    assert "template" not in cli(*arguments, "--threads=1", "--max-tokens=2")[2]
    without = [x for x in arguments if x not in ("--chat-template", str(file))]
    assert "template" in cli(*without, "--threads=1", "--max-tokens=2")[2]
