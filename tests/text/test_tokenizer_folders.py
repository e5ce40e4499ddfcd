"""However a tokenizer was saved, a folder gives the ids that transformers gives."""

import json
from datetime import datetime

import pytest
import tiny
import transformers
from hypothesis import example, given
from vocabularies import llama_2, sentencepiece_model, texts

from blockdraft import BlockdraftError
from blockdraft.formats.hub import locate
from blockdraft.text.tokenizer import Tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}<|turn|>"
)
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def assert_as_in_transformers(folder):
    ours, theirs = Tokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.eos_token == theirs.eos_token_id

    @given(texts.filter(str.strip))
    @example("hi</s>\nhi")
    @example(" <|turn|> a <b> <new> <|end|>")
    def check(text):
        ids = theirs.encode(text)
        assert ours.encode(text, raw=True) == ids
        assert ours.decode(ids) == theirs.decode(ids)

    check()
    if theirs.chat_template:
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": " é"}] * 2
        for tools in (None, TOOLS)[: 1 + ("tools" in str(theirs.chat_template))]:
            chat = theirs.apply_chat_template(messages[:3], tools, add_generation_prompt=True)
            assert ours.encode(messages[:3], tools=tools) == chat["input_ids"]


@pytest.fixture(scope="module")
def llama():
    return llama_2(add_bos_token=True, chat_template=TEMPLATE)


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize(
    "config", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str
)
def test_spaces_of_llama_2s_kind(tmp_path, llama, family, config):
    llama.save_pretrained(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    older = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    tiny.edit_json(tmp_path / "tokenizer.json", normalizer=older, pre_tokenizer=None)
    unset = dict.fromkeys(["legacy", "add_prefix_space", "bos_token"], ...)
    changes = unset | {"tokenizer_class": "LlamaTokenizerFast"} | config
    tiny.edit_json(tmp_path / "tokenizer_config.json", **changes)
    assert_as_in_transformers(tmp_path)


def declarations(size):
    """Files that declare tokens which tokenizer.json lacks."""
    turn = {"content": "<|turn|>", "special": True, "normalized": False, "rstrip": True}
    decoder = {size + 1: {"content": "<new>", "lstrip": True}, size: turn}
    config, older = "tokenizer_config.json", "special_tokens_map.json"
    return [
        {config: {"added_tokens_decoder": decoder}},
        {config: {"added_tokens_decoder": decoder}, older: {"eos_token": "<new>"}},
        {config: {"additional_special_tokens": ["<|turn|>", "<new>"]}},
        {config: {"extra_special_tokens": ["<new>", "<|turn|>"], "pad_token": "<b>"}},
        {config: {"extra_special_tokens": {"turn_token": "<|turn|>"}}},
        {config: {"eos_token": {"__type": "AddedToken", **turn}}},
        {older: {"eos_token": turn, "additional_special_tokens": ["<new>"]}},
        {"added_tokens.json": {"<new>": size + 1, "<|turn|>": size}},
    ]


@pytest.mark.parametrize("kind", ["bytes", "llama"])
@pytest.mark.parametrize("way", range(len(declarations(0))))
def test_tokens_declared_beside_tokenizer_json(tmp_path, llama, kind, way):
    saved = llama if kind == "llama" else tiny.tokenizer(TEMPLATE)
    saved.save_pretrained(tmp_path)
    for name, changes in declarations(len(saved))[way].items():
        if not (tmp_path / name).exists():
            (tmp_path / name).write_text("{}")
        tiny.edit_json(tmp_path / name, **changes)
    assert_as_in_transformers(tmp_path)
    assert Tokenizer.load(tmp_path).inner.token_to_id("<|turn|>") >= len(saved)


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_templates_in_files_or_in_the_config(tmp_path, as_files, named):
    templates = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE, "rag": "No"}
    saved = tiny.tokenizer(templates if named else TEMPLATE)
    saved.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert_as_in_transformers(tmp_path)


def test_a_sentencepiece_model_alone(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model().serialized_model_proto())
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_as_in_transformers(tmp_path)


@pytest.mark.real_model
def test_granite():
    assert_as_in_transformers(locate("ibm-granite/granite-4.0-350m"))


@pytest.mark.parametrize(
    "changes",
    [
        {"added_tokens_decoder": {"first": {"content": "a"}}},
        {"added_tokens_decoder": {"300": {"content": 5}}},
        {"added_tokens_decoder": {"300": 5}},
        {"added_tokens_decoder": []},
        {"additional_special_tokens": 5},
        {"eos_token": {"text": "a"}},
    ],
)
def test_bad_declarations_get_one_line(tmp_path, changes):
    tiny.tokenizer().save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", **changes)
    with pytest.raises(BlockdraftError, match=r"tokenizer_config\.json"):
        Tokenizer.load(tmp_path)


def test_files_may_begin_with_a_byte_order_mark(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    expected = Tokenizer.load(tmp_path).encode("Hi")
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Tokenizer.load(tmp_path).encode("Hi") == expected


def test_a_templates_date_can_be_fixed(monkeypatch):
    monkeypatch.setattr("blockdraft.text.template.now", lambda: datetime(2001, 2, 3))
    tokenizer = Tokenizer.adopt(tiny.tokenizer("{{ strftime_now('%d %B %Y') }}"))
    assert tokenizer.decode(tokenizer.encode("Hi")) == "03 February 2001"
