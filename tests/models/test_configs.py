"""Whatever a checkpoint's JSON files hold, it generates or gives one clear line."""

import copy
import json
import os
import random
import shutil

import pytest
import tiny
from variants import FAMILIES, made_from

from blockdraft import LLM, BlockdraftError

ROUNDS = int(os.environ.get("BLOCKDRAFT_FUZZ_ROUNDS", 1500)) // 60
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 2**31 - 2, 10**400, 0.5, 1e-320, 1e308, float("nan")),
    *("", "text", "two\nlines", "\ud800", "{{", [], [[]], [None], [-1], [2**31 - 1], ["text"]),
    *({}, {"content": 1}, [{}], {"type": []}, {"rope_type": "yarn", "factor": 1e308}),
]
UNWRITTEN_KEYS = {
    "config.json": ["rope_scaling", "layer_types", "sliding_window", "is_causal", "dflash_config"],
    "tokenizer_config.json": ["bos_token", "added_tokens_decoder"],
    "blockdraft.json": ["draft_vocabulary", "target", "validation"],
}


def places(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from places(inner, (*path, key))


def mutations(folder):
    """Each file, its contents, and the path to a value in it."""
    for file in sorted(folder.glob("*.json")):
        if file.name != "tokenizer.json":  # The tokenizers library reads that one.
            values = json.loads(file.read_text())
            for path in [*places(values), *((key,) for key in UNWRITTEN_KEYS.get(file.name, ()))]:
                yield file, values, path


def generates(folders, file, values, path, value):
    changed = inner = copy.deepcopy(values)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    file.write_text(json.dumps(changed))
    try:
        assert LLM(*folders, backend="native", threads=1).generate("Hi", max_tokens=3).token_ids
        return True
    except BlockdraftError as error:
        assert len(str(error).splitlines()) == 1
        return False
    finally:
        file.write_text(json.dumps(values))


@pytest.fixture(scope="module")
def folders(folder, drafter_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("mutated")
    model = shutil.copytree(folder, root / "model", ignore=shutil.ignore_patterns("*.jinja"))
    tiny.edit_json(model / "tokenizer_config.json", chat_template=tiny.TEMPLATE)
    return model, shutil.copytree(drafter_folder, root / "drafter")


def test_any_value_in_a_config_gives_text_or_a_clear_error(folders):
    choices, choose = [x for folder in folders for x in mutations(folder)], random.Random(0).choice
    answers = sum(generates(folders, *choose(choices), choose(ODD_VALUES)) for _ in range(300))
    assert 60 < answers < 240  # Many keys mean nothing to blockdraft, and many do.


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_in_a_familys_config_gives_text_or_a_clear_error(family, tmp_path):
    folders, choose = (
        (tiny.save(made_from(FAMILIES[family]), tmp_path), "none"),
        random.Random(family).choice,
    )
    choices = [x for x in mutations(tmp_path) if x[0].name == "config.json"]
    answers = sum(generates(folders, *choose(choices), choose(ODD_VALUES)) for _ in range(ROUNDS))
    assert 0 < answers < ROUNDS


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", None),
        ("rope_scaling", {}),
        ("rms_norm_eps", 1),
        ("eos_token_id", []),
        ("use_cache", "text"),
    ],
)
def test_values_that_a_reader_must_take(folders, key, value):
    file, values, path = next(x for x in mutations(folders[0]) if x[2] == (key,))
    assert generates(folders, file, values, path, value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("head_dim", 2**31 - 2),
        ("num_hidden_layers", 2**31 - 2),
        ("rms_norm_eps", 10**400),
        ("model_type", "two\nlines"),
        ("eos_token", "\ud800"),
        ("chat_template", [None]),
        ("chat_template", 1),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_values_that_a_reader_must_not_act_on(folders, key, value):
    file, values, path = next(x for x in mutations(folders[0]) if x[2] == (key,))
    assert not generates(folders, file, values, path, value)
