import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import BlockdraftError
from blockdraft.text.prompts.reader import read_prompts

TEXTS = ["Café, s'il vous plaît", 'Say "hi"; twice']
WANTED = [[{"role": "user", "content": text}] for text in TEXTS]
ANSWERED = {"role": "assistant", "content": "Dropped"}


def lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


FILES = [
    ("a.jsonl", lines({"messages": [*messages, ANSWERED]} for messages in WANTED)),
    ("a.jsonl", lines({"conversations": [{"from": "human", "value": text}]} for text in TEXTS)),
    (
        "a.jsonl",
        "\n\n" + lines({"Instruction": text, "input": "", "output": "x"} for text in TEXTS),
    ),
    ("a.jsonl", lines(WANTED)),
    ("a.json", json.dumps(TEXTS, indent=2)),
    ("a.json", json.dumps({"data": [{"anything": text} for text in TEXTS]})),
    ("a.txt", "\n\n".join(TEXTS) + "\n"),
    ("a.csv", 'id,prompt\n1,"Café, s\'il vous plaît"\n2,"Say ""hi""; twice"\n'),
    ("a.csv", 'My list\n\n PROMPT ;id\nCafé, s\'il vous plaît;1\n;\n"Say ""hi""; twice";2\n'),
    ("a.csv", 'question\nCafé, s\'il vous plaît\n"Say ""hi""; twice"'),
    ("a.csv", 'id,prompt\n1,"Café, s\'il vous plaît"\n2,"Say ""hi""; twice"\nTotal\n'),
    (
        "a.csv",
        'Prompts,,\n,,\nid,prompt,topic\n1,"Café, s\'il vous plaît",x\n2,"Say ""hi""; twice"',
    ),
    ("a.csv", 'Prompts\nid,prompt\n1,"Café, s\'il vous plaît"\n2,"Say ""hi""; twice"'),
    ("a.csv", 'My list, final\nid,prompt\n1,"Café, s\'il vous plaît"\n2,"Say ""hi""; twice"'),
    ("a.csv", 'Prompts\n\nquestion\nCafé, s\'il vous plaît\n"Say ""hi""; twice"'),
    ("a.csv", 'Task\nCafé, s\'il vous plaît\n"Say ""hi""; twice"'),
    ("a.txt", "id\tprompt\n" + "".join(f"0\t{text}\n" for text in TEXTS)),
    ("a.txt", lines({"prompt": text} for text in TEXTS)),
    ("a.json", json.dumps([{"role": "teacher", "prompt": text} for text in TEXTS])),
    ("a.jsonl", lines([{"prompt": TEXTS[0]}, {"error": "Timed out"}, {"prompt": TEXTS[1]}])),
    ("a.jsonl", lines([{"error": "Timed out"}, *({"task": text} for text in TEXTS)])),
    ("a.tsv", "id\ttext\n" + "".join(f"0\t{text}\n" for text in TEXTS)),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("name", "text"), FILES)
def test_every_shape_and_encoding_reads_the_same(name, text, encoding, tmp_path):
    for newline in ("\n", "\r\n"):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert read_prompts(str(tmp_path / name)).prompts == WANTED


def test_parquet_and_data_sets(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": WANTED}), tmp_path / "train.parquet")
    assert read_prompts(str(tmp_path / "train.parquet")).prompts == WANTED
    assert read_prompts(f"hf:{tmp_path}@train").prompts == WANTED


def test_alpaca_input_joins_its_instruction(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"instruction": "Sum", "input": "1 2"}')
    assert read_prompts(str(tmp_path / "a.jsonl")).prompts[0][0]["content"] == "Sum\n\n1 2"


def test_a_lone_row_is_no_wrapper(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Sort these", "examples": ["a", "b"]}')
    assert read_prompts(str(tmp_path / "a.jsonl")).prompts[0][0]["content"] == "Sort these"


@pytest.mark.parametrize("rows", [["Hi"], [{"prompt": "Hi"}], [{"task": "Hi"}]])
def test_a_wrappers_system_prompt_reaches_its_rows(rows, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"System": "Be brief", "prompts": rows}))
    (prompt,) = read_prompts(str(tmp_path / "a.json")).prompts
    assert [turn["content"] for turn in prompt] == ["Be brief", "Hi"]


@pytest.mark.parametrize(
    ("name", "texts"),
    [("a.csv", ["Hello", "Rewrite this, question", "text"]), ("a.txt", ['{"a": 1}', "[1] Why?"])],
)
def test_prompts_that_look_like_structure_stay_prompts(name, texts, tmp_path):
    (tmp_path / name).write_text("prompt\n" * name.endswith("csv") + "\n".join(texts))
    assert [x[0]["content"] for x in read_prompts(str(tmp_path / name)).prompts] == texts


def test_a_guessed_code_page_is_reported(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("Hallo\n„groß“".encode("cp1252"))  # Its end is UTF-8 too.
    assert read_prompts(str(tmp_path / "a.txt")).prompts[1][0]["content"] == "„groß“"
    assert "line 2: not UTF-8" in caplog.text


def test_unusable_rows_are_counted_or_refused(tmp_path, caplog):
    (path := tmp_path / "a.jsonl").write_text(lines([TEXTS[0], {"a": 1, "b": 2}, " ", TEXTS[1]]))
    assert read_prompts(str(path)).prompts == WANTED
    assert "skipped 2 unusable rows" in caplog.text
    with pytest.raises(BlockdraftError, match="row 2"):
        read_prompts(str(path), skip_unusable=False)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b'"one"\n\n{"prompt": \n', "line 3: not JSON"),
        ("a.jsonl", b"[" * 10**5, "nested too deeply"),
        ("a.jsonl", b"", "no prompts"),
        ("a.jsonl", '"é"\n'.encode() + '"é"'.encode("cp1252"), "line 2: the encoding"),
        ("a.csv", b"id,prompt\n1,a\n2,b,c\n", "line 3: 3 cells"),
        ("a.csv", b'id,prompt\n1,"a\n2,b\n', "line 2"),
        ("a.csv", b"a,b\n1,2\n", "no header"),
        ("a.csv", b"id,type,body\n1,question,Why?\n2,question,How?\n", "line 1: this may be"),
        ("a.csv", b"Tell me why\nTell me how\n", "no header"),
        ("a.csv", b'prompt\n"Hello" in French?\n', "line 2: the line's end expected"),
        ("a.parquet", b"PAR1", "cannot read"),
    ],
)
def test_a_broken_file_names_its_line_and_cause(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BlockdraftError, match=cause):
        read_prompts(str(tmp_path / name))


keys = st.sampled_from(
    ["messages", "role", "content", "prompt", "turns", "system", "instruction", "input"]
)
values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "[]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
)


@given(
    data=values.map(lambda x: json.dumps(x).encode()) | st.binary(),
    suffix=st.sampled_from(["jsonl", "csv", "txt"]),
)
def test_any_file_gives_prompts_or_a_clear_error(tmp_path_factory, data, suffix):
    (path := tmp_path_factory.getbasetemp() / f"fuzz.{suffix}").write_bytes(data)
    try:
        prompts = read_prompts(str(path)).prompts
    except BlockdraftError as error:
        assert path.name in str(error)
    else:
        assert all(isinstance(turn["content"], str) for prompt in prompts for turn in prompt)
