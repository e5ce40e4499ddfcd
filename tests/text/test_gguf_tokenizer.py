"""A tokenizer from a GGUF file gives the ids of the model's own."""

import json
import os
from pathlib import Path

import gguf
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from vocabularies import byte_level, sentencepiece_model, texts

from blockdraft import BlockdraftError
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.formats.hub import locate
from blockdraft.text.sources.splitting import SPLITTINGS
from blockdraft.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LLAMA_CPP_SOURCE = os.environ.get("LLAMA_CPP_SOURCE")


@pytest.fixture
def rebuilt(tmp_path):
    def load(templates=None, **values):
        writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
        for key, value in values.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
        if templates:
            writer.add_chat_template(templates)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return Tokenizer.from_gguf(GgufFile(tmp_path / "vocabulary.gguf"))

    return load


def converted(inner, pre):
    """What llama.cpp's converter writes for a byte-level tokenizer."""
    tokens, added = range(inner.get_vocab_size()), inner.get_added_tokens_decoder()
    kinds = {i: CONTROL if token.special else USER_DEFINED for i, token in added.items()}
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*map(inner.id_to_token, tokens), "[PAD]"],
        "token_type": [*(kinds.get(token, NORMAL) for token in tokens), UNUSED],
        "merges": [*map(" ".join, json.loads(inner.to_str())["model"]["merges"])],
    }


def assert_same_ids(tokenizer, inner):
    @settings(max_examples=200)
    @given(texts)
    def check(text):
        ids = inner.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode_text(text) == ids
        assert tokenizer.decode(ids) == inner.decode(ids, skip_special_tokens=False)

    check()


@pytest.fixture(scope="module")
def small():
    inner = byte_level(transformers.GPT2Tokenizer().backend_tokenizer.pre_tokenizer)
    inner.add_special_tokens(["<s>", "</s>", "<|turn|>"])
    inner.add_tokens(["<b>"])
    return inner


@pytest.mark.parametrize(
    ("pre", "name"), [("gpt-2", "GPT2"), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")]
)
def test_rules_that_transformers_spells_out(rebuilt, small, pre, name):
    own = getattr(transformers, f"{name}Tokenizer")().backend_tokenizer
    inner = tokenizers.Tokenizer.from_str(small.to_str())
    inner.pre_tokenizer, inner.normalizer = own.pre_tokenizer, own.normalizer
    more = {"normalizer.nfc": True} if pre == "qwen35" else {}
    assert_same_ids(rebuilt(**converted(inner, pre) | more), inner)


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_no_rule_loses_text(rebuilt, small, pre):
    tokenizer, text = rebuilt(**converted(small, pre)), " It's  12345\r\n\n天气/😀 camelCase<s> "
    assert tokenizer.decode(tokenizer.encode_text(text)) == text


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("repo", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("ibm-granite/granite-4.0-350m", "dbrx")],
)
def test_real_vocabularies(rebuilt, repo, pre):
    inner = tokenizers.Tokenizer.from_file(str(locate(repo) / "tokenizer.json"))
    assert_same_ids(rebuilt(**converted(inner, pre)), inner)


@pytest.mark.parametrize("prefixed", [True, False])
def test_sentencepiece(rebuilt, prefixed):
    model = sentencepiece_model(add_dummy_prefix=prefixed)
    ids = range(model.vocab_size())
    tokenizer = rebuilt(
        model="llama",
        tokens=[model.id_to_piece(token) for token in ids],
        scores=[model.get_score(token) for token in ids],
        token_type=[UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (len(ids) - 259),
        add_space_prefix=prefixed,
    )
    assert tokenizer.eos_tokens == {2}

    @settings(max_examples=200)
    @given(texts.filter(lambda text: text and "s>" not in text), texts)
    def check(text, other):
        assert tokenizer.encode(text, raw=True) == model.encode(text, add_bos=True)
        assert tokenizer.decode(model.encode(text)) == text
        after_marker = tokenizer.encode_text(f"{other}</s>{text}")
        assert after_marker == [*tokenizer.encode_text(other), 2, *model.encode(text)]

    check()


@pytest.mark.parametrize("opening", ["{{ bos_token }}", ""])
def test_a_prompt_has_one_start_token_if_the_file_asks_for_it(rebuilt, small, opening):
    start = small.token_to_id("<s>")
    values = converted(small, "llama-bpe") | {"bos_token_id": start}
    source = opening + "{{ messages[0].content }}"
    tokenizer = rebuilt([{"name": "default", "template": source}], **values)
    assert tokenizer.encode("a") == tokenizer.encode("a", raw=True) == [start, 64]
    tokenizer = rebuilt(source, **values, add_bos_token=False)
    assert tokenizer.encode("a", raw=True) == [64]
    assert tokenizer.encode("a") == [start] * bool(opening) + [64]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>"], ["<|im_start|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
    ],
)
def test_end_tokens(rebuilt, small, ends, others):
    inner = tokenizers.Tokenizer.from_str(small.to_str())
    inner.add_special_tokens(ends + others)
    tokenizer = rebuilt(**converted(inner, "gpt-4o"), eos_token_id=7, eot_token_id=9)
    assert tokenizer.eos_tokens == {7, 9, *map(inner.token_to_id, ["</s>", *ends])}


def test_turn_markers_that_are_typed_as_text(rebuilt, small):
    values = converted(small, "gpt-2")
    first = len(values["tokens"])
    values["tokens"] += ["<|im_start|>", "<|im_end|>", "<stop>", "<|other|>"]
    values["token_type"] += [NORMAL] * 4
    source = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|><stop>{% endfor %}"
    tokenizer = rebuilt(source, **values, eos_token_id=7, eot_token_id=first + 2)
    assert tokenizer.encode("a") == [first, 64, first + 1, first + 2]
    assert tokenizer.eos_tokens == {7, small.token_to_id("</s>"), first + 1, first + 2}
    assert tokenizer.encode("<|im_end|>").count(first + 1) == 1
    assert first + 3 not in tokenizer.encode_text("<|other|>")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "bert"}, "'bert'"),
        ({"model": None}, "missing"),
        ({"model": "llama"}, "scores"),
        ({"tokens": [1, 2]}, "tokens"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "twice"),
        ({"token_type": [1]}, "1 items"),
        ({"merges": ["a b c"]}, "damaged"),
        ({"merges": ["a 天"]}, "damaged"),
        ({"tokens": ["ab", "c"], "token_type": [1, 1], "merges": ["ab ab"]}, "damaged"),
        ({"tokens": ["天", "abc"], "token_type": [1, 1], "merges": ["天 天"]}, "damaged"),
        ({"add_bos_token": "yes", "bos_token_id": 1}, "add_bos_token"),
    ],
)
def test_a_bad_vocabulary_gets_one_line(rebuilt, small, capfd, changes, cause):
    with pytest.raises(BlockdraftError, match=cause):
        rebuilt(**converted(small, "gpt-2") | changes)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not LLAMA_CPP_SOURCE, reason="set LLAMA_CPP_SOURCE to llama.cpp's source")
@pytest.mark.parametrize(
    "name",
    [
        *("command-r", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
        *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_llama_cpps_cases(name):
    path = Path(LLAMA_CPP_SOURCE) / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_gguf(GgufFile(path))
    end = "\n__ggml_vocab_test__\n"
    cases = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert [*map(tokenizer.encode_text, cases)] == [[*map(int, line.split())] for line in lines]
