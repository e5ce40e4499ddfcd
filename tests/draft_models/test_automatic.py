"""What `--drafter auto` gives a model, and what it says when something cannot be had."""

import logging
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from ggufs import save_gguf
from variants import VARIANTS

from blockdraft import BlockdraftError
from blockdraft.api import automatic, drafting
from blockdraft.api.source import Source
from blockdraft.draft_models import catalog
from blockdraft.drafters.catalog import Published
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.formats import hub

SMALL = catalog.DraftModel("owner/small", 0, 10**6, 272 * 10**6, 2.0)


@pytest.fixture
def auto(model, monkeypatch, caplog, tmp_path):
    """Gives the models that draft, and the lines that were logged. The hub's cache is empty."""
    monkeypatch.setattr(catalog, "_LARGEST_FIRST", [SMALL])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "blockdraft")
    return lambda: ([x.name for x in model.proposer().sources if x.is_model], caplog.messages)


@pytest.fixture
def online(monkeypatch, folder):
    info, downloads = SimpleNamespace(siblings=[]), []
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(hub, "download", downloads.append)
    monkeypatch.setattr(drafting, "Source", lambda name: Source(folder))
    return downloads


def test_one_line_says_what_drafts_and_what_is_downloaded(auto, online):
    line = "drafting with small and lookup; downloading owner/small once (272 MB)"
    assert auto() == (["draft_model"], [line]) and online == [SMALL.repo]


def test_a_trained_drafter_is_combined_with_it_unless_named(
    auto, online, model, drafter_folder, monkeypatch
):
    monkeypatch.setattr(drafting, "local_drafter", lambda _: DrafterCheckpoint(drafter_folder))
    assert auto()[0] == ["drafter", "draft_model"]
    assert [x.name for x in model.proposer(drafter_folder).sources if x.is_model] == ["drafter"]


def test_offline_it_falls_back_with_one_line(auto, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    models, (line,) = auto()
    assert not models and line.startswith("drafting with lookup alone; cannot download owner/small")


def test_a_hub_that_never_answers_is_not_waited_for(auto, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: never.wait())
    monkeypatch.setattr(drafting, "published_drafter", lambda _: Published("owner/drafter"))
    monkeypatch.setattr(automatic, "_PATIENCE", 0.01)
    models, (line,) = auto()
    never.set()
    assert not models and line.count("did not answer in time") == 2


def test_an_unreadable_cache_does_not_stop_the_model(auto, monkeypatch):
    def refuse(*_):
        raise PermissionError("the cache is someone else's")

    monkeypatch.setattr(hub, "cached_folder", refuse)
    assert auto() == ([], ["drafting with lookup alone; the cache is someone else's"])


def test_a_cached_gguf_draft_model_needs_no_hub(auto, model, reference, monkeypatch, tmp_path):
    (snapshot := tmp_path / "models--o--r/snapshots/a").mkdir(parents=True)
    (tmp_path / "models--o--r/refs").mkdir()
    (tmp_path / "models--o--r/refs/main").write_text("a")
    save_gguf(snapshot / "m-F32.gguf", reference)
    monkeypatch.delattr(hub, "download")
    assert model.proposer("o/r:F32").sources[-1].name == "draft_model"


def test_short_of_memory_nothing_is_downloaded(auto, online, monkeypatch):
    monkeypatch.setattr(automatic, "available_memory", lambda: 0)
    models, (line,) = auto()
    assert not (models or online) and "memory" in line


def test_a_drafter_that_does_not_fit_stops_the_model_only_if_named(
    auto, model, drafter_folder, monkeypatch
):
    monkeypatch.setattr(catalog, "_LARGEST_FIRST", [])
    monkeypatch.setattr(drafting, "published_drafter", lambda _: Published(str(drafter_folder)))
    monkeypatch.setattr(hub, "download_size", lambda *_: None)
    monkeypatch.setattr(model.target, "available_memory", lambda: 0)
    models, lines = auto()
    assert not models and "memory" in lines[-1]
    with pytest.raises(BlockdraftError, match="memory"):
        model.proposer(drafter_folder)


def test_a_models_size_counts_only_the_experts_that_a_token_uses(monkeypatch, tmp_path):
    made = tiny.model(**VARIANTS["qwen3 moe"])
    spec = Source(tiny.save(made, tmp_path)).checkpoint().spec
    share = made.config.num_experts_per_tok / made.config.num_experts
    active = sum(
        x.numel() * (share if ".experts." in name else 1)
        for name, x in made.named_parameters()
        if x.ndim > 1 and "embed" not in name
    )
    for smallest, gets in [(round(active), True), (round(active) + 1, False)]:
        monkeypatch.setattr(catalog, "_LARGEST_FIRST", [SMALL._replace(smallest_target=smallest)])
        assert bool(catalog.draft_model_for(spec)) is gets
