import json

import pytest

from blockdraft.cli.results import open_results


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
    with open_results(out):
        status, _, notes = batch()
    assert status == 1 and "another command" in notes
