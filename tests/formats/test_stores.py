import json

import pytest

from blockdraft.errors import BlockdraftError
from blockdraft.formats.hub import locate
from blockdraft.formats.stores import ollama
from blockdraft.formats.stores.listing import stored_model, stored_models

SPLIT = [f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]


def test_every_listed_name_leads_to_its_own_file(stores, folder):
    stores.pull("smollm2:135m", b"1")
    stores.name("manifests/registry.ollama.ai/me/mine/latest", stores.manifest(model=b"22"))
    stores.name("manifests/hf.co/o/r-GGUF/Q8_0", stores.manifest(model=b"333"))
    stores.in_hub("o/whole", folder)
    files = [
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "mmproj-F16.gguf",
        *SPLIT,
        "a-00001-of-00002.gguf",
    ]
    stores.in_hub("o/r-GGUF", files=dict.fromkeys(files, b"4444"))
    stores.in_hub("o/unfinished", files={"config.json": b"{}"})
    stores.in_lm_studio("o/r-GGUF", "m-Q8_0.gguf", b"55555")
    stores.in_lm_studio("My models/an import", "it.Q2_K.gguf", b"666666")
    models = stored_models()
    assert {model.name: (model.store, model.size) for model in models} == {
        "smollm2:135m": ("Ollama", 1),
        "me/mine:latest": ("Ollama", 2),
        "hf.co/o/r-GGUF:Q8_0": ("Ollama", 3),
        "o/whole": ("Hugging Face", (folder / "model.safetensors").stat().st_size),
        "o/r-GGUF:Q4_K_M": ("Hugging Face", 4),
        "o/r-GGUF:m-UD-Q4_K_M.gguf": ("Hugging Face", 4),
        "o/r-GGUF:Q6_K": ("Hugging Face", 8),
        "o/r-GGUF:Q8_0": ("LM Studio", 5),
        "My models/an import:Q2_K": ("LM Studio", 6),
    }
    for model in models:
        assert locate(model.name) == model.path and stored_model(model.name.upper()) == model
    assert stored_model("My models/an import") in models and not stored_model("o/r-GGUF")


@pytest.mark.parametrize(
    "name", ["tiny", "Tiny:LATEST", "library/tiny", "registry.ollama.ai/library/tiny:latest"]
)
def test_a_name_may_be_written_as_ollama_takes_it(stores, name):
    stores.pull("tiny:latest", b"this")
    stores.pull("tiny:other", b"another")
    assert locate(name).read_bytes() == b"this"


def test_the_later_layout_goes_first_and_a_list_gives_its_gguf(stores):
    stores.pull("tiny:1b", b"old")
    children = [
        stores.blob(stores.manifest(tensor=b"for a Mac")) | {"format": "safetensors"},
        {"digest": "sha256:" + "0" * 64, "format": "gguf"},  # Never pulled.
        stores.blob(stores.manifest(model=b"new")) | {"format": "gguf"},
    ]
    stores.name("manifests-v2/ollama.com/library/tiny/1b", {"manifests": children})
    (model,) = stored_models()
    assert (model.name, model.path.read_bytes()) == ("tiny:1b", b"new")


def test_without_settings_the_stores_are_where_their_programs_put_them(stores, monkeypatch):
    stores.pull("mine:1", b"1")
    stores.ollama = stores.ollama.rename(stores.folder / "service")
    monkeypatch.setattr(ollama, "_SERVICE_STORE", str(stores.ollama))
    stores.ollama, stores.lm_studio = (
        stores.folder / f".{x}/models" for x in ("ollama", "lmstudio")
    )
    stores.pull("mine:2", b"2")
    stores.in_lm_studio("o/usual", "m.gguf", b"3")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(stores.folder))
    for name in ("OLLAMA_MODELS", "BLOCKDRAFT_LM_STUDIO"):
        monkeypatch.delenv(name)
    assert [model.name for model in stored_models()] == ["mine:2", "mine:1", "o/usual:m"]

    (home := stores.folder / "moved").mkdir()
    (stores.folder / ".lmstudio-home-pointer").write_text(f"{home}\r\n", "utf-8-sig")
    stores.lm_studio = stores.folder / "another disk"
    (home / "settings.json").write_text(json.dumps({"downloadsFolder": str(stores.lm_studio)}))
    stores.in_lm_studio("o/moved", "m.gguf", b"4")
    assert stored_models()[-1].name == "o/moved:m"


def layer(digest):
    return {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]}


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (lambda stores: stores.manifest(model=b"1", adapter=b"2"), "adapter"),
        (lambda stores: stores.manifest(tensor=b"1"), "not one GGUF"),
        (lambda stores: {"layers": None}, "not one GGUF"),  # A model in Ollama's cloud.
        (lambda stores: stores.manifest(model=b"1", params="[1"), "damaged"),
        (lambda stores: layer("sha256:" + "0" * 64), "incomplete"),
        (lambda stores: layer("../manifests/r/library/bad/1"), "damaged"),
        (lambda stores: [], "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_followed_says_why_and_hides_no_other(stores, manifest, cause):
    stores.pull("good:1", b"1")
    stores.name("manifests/ollama.com/library/bad/1", manifest(stores))
    assert {x.name: bool(x.obstacle) for x in stored_models()} == {"bad:1": True, "good:1": False}
    with pytest.raises(BlockdraftError, match=f"bad:1 .*{cause}"):
        locate("bad:1")


def test_a_missing_name_of_ollamas_is_not_sought_on_the_hub(stores):
    with pytest.raises(BlockdraftError, match=r"no llama3\.2:3b.*ollama pull"):
        locate("llama3.2:3b")


@pytest.mark.parametrize("name", ["llama3.2", "Llama3.2:latest", "llama3.2:8b"])
def test_a_wrong_tag_is_answered_with_those_that_are_here(stores, name):
    for each in ("llama3.2:1b", "llama3.2:3b", "llama3.2-vision:11b"):
        stores.pull(each, b"1")
    with pytest.raises(BlockdraftError, match=r"give llama3\.2:1b or llama3\.2:3b, or run"):
        locate(name)
