import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from ggufs import save_gguf

from blockdraft.cli.batch.json_lines import JsonLines


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "id,text\n" + "".join(f"é{n},Row {n}\n" for n in range(5))
    )
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def batch(cli, folder, source, out):
    shared = ["--model", folder, "--threads", 1, "--max-tokens", 5, "--prompts", source]
    return lambda *more: cli("generate", *shared, "--out", out, *more)


def answers(path):
    records = map(json.loads, path.read_bytes().splitlines())
    return [(x["row"], x["id"], x["input_text"], x["token_ids"]) for x in records]


def test_a_result_has_its_rows_number_and_columns(batch, out, cli, folder, monkeypatch):
    monkeypatch.setattr("blockdraft.cli.terminal._LOG_INTERVAL", 0)
    status, printed, notes = batch()
    alone = json.loads(cli("generate", "Row 2", "--model", folder, "--max-tokens", 5, "--json")[1])
    assert (status, printed) == (0, "") and "answered 3 of 5 rows" in notes
    assert answers(out)[2] == (3, "é2", "Row 2", alone["token_ids"])


def test_a_batch_goes_on_wherever_it_was_cut(batch, out, seen):
    batch()
    whole, expected = out.read_bytes(), answers(out)
    second = whole.index(b"\n") + 1
    for cut in (3, second - 1, second, second + 19, len(whole) - 1, len(whole)):
        out.write_bytes(whole[:cut])
        seen.clear()
        assert batch("--drafter", "none")[0] == 0 and answers(out) == expected
        assert len(seen) == 5 - whole[:cut].count(b"\n")


@pytest.mark.parametrize("lost", [0, 1, 30])
def test_zeros_that_a_power_cut_left_are_dropped(batch, out, lost):
    batch()
    whole, expected = out.read_bytes(), answers(out)
    out.write_bytes(whole[: len(whole) - lost] + bytes(4096))
    assert batch()[0] == 0 and answers(out) == expected


def test_a_model_is_known_by_its_contents(batch, folder, out, tmp_path):
    batch()
    shutil.copytree(folder, moved := tmp_path / "moved")
    (moved / "README.md").write_text("Notes")
    status, _, notes = batch("--model", moved)
    assert status == 0 and "already has 5" in notes
    (moved / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "new --out" in batch("--model", moved)[2]


@pytest.mark.parametrize("name", ["m.gguf", "m/model.safetensors"])
def test_a_replaced_model_does_not_go_on_with_anothers_answers(batch, reference, tmp_path, name):
    model = (
        save_gguf(tmp_path / name, reference)
        if name == "m.gguf"
        else tiny.save(reference, tmp_path / "m")
    )
    assert batch("--model", model)[0] == 0
    data = bytearray((tmp_path / name).read_bytes())
    data[-100] ^= 1
    (tmp_path / name).write_bytes(data)
    status, _, notes = batch("--model", model)
    assert status == 1 and "new --out" in notes


def test_a_file_that_knows_its_model_by_name_goes_on(batch, folder, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "m")
    out.write_text('{"row": 1, "request": "d9efc1285b7caa81"}\n')
    assert batch("--model", "m")[0] == 0 and len(out.read_bytes().splitlines()) == 5


def test_numbers_that_json_lacks_become_null(cli, folder, out, tmp_path):
    (rows := tmp_path / "a.jsonl").write_text('{"prompt": "NaN", "a": NaN, "b": [1e999, 2.5]}')
    command = "generate", "--model", folder, "--max-tokens", 1, "--prompts", rows
    assert cli(*command, "--out", out)[0] == 0
    for line in (out.read_text(), cli(*command, "--json")[1]):
        assert [*map(json.loads(line).get, ("prompt", "a", "b"))] == ["NaN", None, [None, 2.5]]


def test_json_that_was_cut_is_no_answer(batch, cli, folder, source, out):
    schema = "--json-schema", '{"const": "Some words"}'
    status, _, notes = batch(*schema)
    assert status == 1 and "row 5: the length limit cut" in notes and not answers(out)
    for more in (["Hi", "--max-tokens", 5], ["--prompts", source, "--stop", "words"]):
        status, _, notes = cli("generate", "--model", folder, *schema, *more)
        assert status == 1 and "cut the JSON short" in notes


def test_answers_that_ended_are_kept_under_a_higher_limit(batch):
    schema = "--json-schema", '{"const": 1}'
    assert batch(*schema)[0] == 0
    assert "already has 5" in batch(*schema, "--max-tokens", 50)[2]


def test_cut_rows_are_redone_with_a_larger_limit(batch, out, seen):
    stop = "--stop", "O"  # It ends some answers.
    assert "raise the limit" in batch(*stop)[2]
    out.chmod(0o600)
    before, mode = out.read_bytes().splitlines(), out.stat().st_mode
    ended = {line for line in before if b'"finish_reason": "stop"' in line}
    seen.clear()
    assert batch(*stop, "--max-tokens", 1)[0] == 0 and not seen
    assert batch(*stop, "--max-tokens", 9)[0] == 0 and 0 < len(seen) == 5 - len(ended) < 5
    assert ended < set(out.read_bytes().splitlines()) and out.stat().st_mode == mode
    redone = answers(out)
    out.unlink()
    assert batch(*stop, "--max-tokens", 9)[0] == 0 and answers(out) == redone


@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit])
def test_a_cut_answer_stays_until_it_has_been_redone(batch, out, monkeypatch, ending):
    def add_one(*arguments):
        add(*arguments)
        raise ending

    batch()
    add = JsonLines.add
    with monkeypatch.context() as patch, suppress(SystemExit):
        patch.setattr(JsonLines, "add", add_one)
        batch("--max-tokens", 6)
    assert batch()[0] == 0
    assert [(x[0], len(x[3])) for x in answers(out)] == [(1, 6), (2, 5), (3, 5), (4, 5), (5, 5)]


def test_results_of_an_earlier_release_go_on_and_are_redone(cli, tmp_path, monkeypatch, seen):
    """Commit e22dbbe wrote results.jsonl with this command, before the last row was added."""
    tests = Path(__file__).parents[1]
    monkeypatch.chdir(shutil.copytree(tests / "cli/released", tmp_path / "released"))
    shutil.copytree(tests / "training/released/model", "model")
    command = "generate", "--model=model", "--prompts=rows.csv", "--out=results.jsonl", "--stop=rb"
    before = (out := Path("results.jsonl")).read_bytes()
    assert cli(*command, "--max-tokens", 4)[0] == 0 and len(seen) == 1
    assert out.read_bytes().startswith(before)
    earlier = answers(out)
    for _ in range(2):
        assert cli(*command, "--max-tokens", 6)[0] == 0 and len(seen) == 1 + 3
    for old, new in zip(earlier, answers(out), strict=True):
        assert old[:3] == new[:3] and old[3] == new[3][:4]


def test_a_blank_row_fails_alone(batch, cli, folder, source, out):
    source.write_text(source.read_text().replace("Row 1", ""))
    status, _, notes = batch()
    assert status == 1 and "row 2 (line 3): the prompt is empty" in notes
    assert [x[0] for x in answers(out)] == [1, 3, 4, 5]
    command = "generate", "--model", folder, "--prompts", source, "--json-schema", '{"const": 1}'
    assert cli(*command)[:2] == (1, "1\n\n1\n1\n1\n")
    printed = [*map(json.loads, cli(*command, "--json")[1].splitlines())]
    assert [x.get("text") for x in printed] == ["1", None, "1", "1", "1"] and printed[1]["error"]


def test_a_row_that_fails_holds_up_no_other_and_is_tried_again(batch, source, out):
    text = source.read_text()
    source.write_text(text.replace("Row 1", "x" * 600))
    status, _, notes = batch()
    assert status == 1 and "row 2: " in notes and [x[0] for x in answers(out)] == [1, 3, 4, 5]
    source.write_text(text + "new,Row 5\n")
    assert batch()[0] == 0 and [x[0] for x in answers(out)] == [1, 3, 4, 5, 2, 6]


def test_printed_answers_wait_for_a_row_that_is_too_long_to_be_mended(cli, folder, source):
    source.write_text(source.read_text() + "long," + "x" * 600)
    status, printed, notes = cli("generate", "--model", folder, "--prompts", source)
    assert (status, printed) == (1, "") and "row 6: " in notes


def test_a_flag_that_suits_no_row_prints_nothing(cli, folder, source):
    flags = "--thinking", "--chat-template", "{{ messages }}"
    status, printed, notes = cli("generate", "--model", folder, "--prompts", source, *flags)
    assert (status, printed) == (1, "") and notes.count("no switch for thinking") == 1


@pytest.mark.parametrize("change", [["Translate"], ["--temperature", 1], ["--system", "Hi"], []])
def test_answers_to_another_command_are_left_alone(batch, source, out, change):
    batch()
    out.write_bytes(before := out.read_bytes()[:-9])
    if not change:
        source.write_text(source.read_text().replace("Row 1", "Another"))
    status, _, notes = batch(*change)
    assert status == 1 and "new --out" in notes and out.read_bytes() == before


@pytest.mark.parametrize("data", [b"My notes", b'{"prompt": "Hi"}\n', b'{"row": 1}\n', b"\xff\n"])
def test_any_other_file_is_left_alone(batch, out, data):
    out.write_bytes(data)
    status, _, notes = batch()
    assert status == 1 and "new --out" in notes and out.read_bytes() == data


def test_two_commands_cannot_write_one_file(batch, out):
    with JsonLines(out).held():
        status, _, notes = batch()
    assert status == 1 and "another command" in notes
