"""Finding checkpoints, against a hub of our own on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import gguf
import huggingface_hub
import numpy as np
import pytest
from formats.test_gguf_reader import assert_holds, write
from ggufs import save_gguf

from blockdraft import BlockdraftError
from blockdraft.api.source import Source
from blockdraft.formats.gguf.choice import drafters_in
from blockdraft.formats.hub import download_size, locate

COMMIT = "a" * 40
QUANTS = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_XS.gguf", "m.BF16.gguf", "m-F16.gguf"]
QUANTS += ["mmproj-F16.gguf", "dflash-Q4_K_M.gguf", "m-Q8_0.gguf", "config.json", "README.md"]
PARTS = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        if hub.down:
            return self.send_error(400)
        if "/resolve/" in path:
            return self.send_file(path.split("/", 5)[5])
        if "/tree/main" in path:
            entries = [{"path": k, "size": len(v), "oid": digest(v)} for k, v in hub.files.items()]
            return self.send(json.dumps([entry | {"type": "file"} for entry in entries]).encode())
        if "/tree/" in path:
            return self.send_error(404)  # As some mirrors do.
        siblings = [{"rfilename": name} for name in [*hub.files, "not_mirrored.json"]]
        return self.send(json.dumps({"id": "o/r", "sha": COMMIT, "siblings": siblings}).encode())

    def send_file(self, name):
        hub, body = self.server, self.server.files[name]
        if hub.has_ranges and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            part = body[first : last + 1]
            hub.peeked += len(part)
            return self.send(part, f"bytes {first}-{first + len(part) - 1}/{len(body)}")
        if self.command == "GET":
            hub.sent.append(name)
            hub.before_sending()
        return self.send(body)

    def send(self, body, content_range=None):
        self.send_response(206 if content_range else 200)
        if content_range:
            self.send_header("Content-Range", content_range)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", self.server.commit)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sent, server.down = {}, [], False
        server.commit, server.has_ranges, server.peeked = COMMIT, True, 0
        server.before_sending = lambda: None
        server.offer = lambda *names: server.files.update({name: name.encode() for name in names})
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k", ["m-Q4_K.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":bf16", ["m.BF16.gguf"]),
        (":m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        (":Q6_K", PARTS),
    ],
)
def test_one_gguf_is_downloaded_and_then_found_without_the_hub(hub, tag, files):
    hub.offer(*QUANTS, *PARTS)
    path = locate(f"o/r{tag}")
    assert (path.read_text(), sorted(hub.sent)) == (files[0], files)
    hub.down = True
    assert locate(f"o/r{tag}") == path


@pytest.mark.parametrize("files", [["m-Q8_0.gguf", "m-Q2_K.gguf"], ["m.gguf", "mmproj-m.gguf"]])
def test_without_the_usual_type_the_next_or_the_only_one_is_taken(hub, files):
    hub.offer(*files)
    assert locate("o/r").name == files[0]
    hub.down = True
    assert locate("o/r").name == files[0]


def test_what_is_cached_does_not_change_the_default(hub):
    hub.offer(*QUANTS)
    locate("o/r:Q8_0")
    assert locate("o/r").name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("repo", "file"), [("o/r", "dflash-Q4_K_M.gguf"), ("o/r-DSpark-GGUF", "m-Q4_K_M.gguf")]
)
def test_a_drafter_is_told_from_the_model_beside_it(hub, repo, file):
    hub.offer(*QUANTS)
    assert locate(f"{repo}:Q4_K_M").name == "m-Q4_K_M.gguf"
    assert locate(f"{repo}:Q4_K_M", wanted=drafters_in(repo)).name == file


def test_a_missing_part_is_fetched(hub):
    hub.offer(*PARTS)
    (second := locate("o/r:Q6_K").parent.parent / PARTS[1]).unlink()
    locate("o/r:Q6_K")
    assert second.exists()


def test_a_part_that_the_repository_lacks_is_named_before_any_download(hub):
    hub.offer(PARTS[0])
    with pytest.raises(BlockdraftError, match=f"lacks the part {PARTS[1]}"):
        locate("o/r:Q6_K")
    assert not hub.sent


def test_parts_are_downloaded_side_by_side(hub):
    hub.offer(*PARTS)
    hub.before_sending = (meeting := threading.Barrier(len(PARTS), timeout=20)).wait
    locate("o/r:Q6_K")
    assert not meeting.broken


def test_what_came_from_an_earlier_commit_is_found_without_the_hub(hub):
    hub.offer(*QUANTS, *PARTS, "model.safetensors")
    hub.files["config.json"] = b"{}"
    found = {name: locate(name) for name in ("o/r", "o/r:Q6_K", "o/r:Q4_K_M")}
    hub.commit = "b" * 40
    found["o/r:Q8_0"] = locate("o/r:Q8_0")
    assert found["o/r:Q8_0"].parent.name == hub.commit
    hub.down = True
    assert {name: locate(name) for name in found} == found
    assert download_size("o/r") is None


def test_another_branch_does_not_stand_in_for_the_main_one(hub):
    hub.offer(*QUANTS)
    locate("o/r:Q8_0")
    hub.commit = "b" * 40
    huggingface_hub.hf_hub_download("o/r", "m-F16.gguf", revision="trial")
    hub.down = True
    with pytest.raises(BlockdraftError, match="cannot download"):
        locate("o/r:F16")


def test_a_remote_file_reads_like_a_local_one(hub, tmp_path):
    tensors = write(tmp_path / "m.gguf", split_max_tensors=2)
    hub.files |= {f"a/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    vetted = []
    locate("o/r", vet=lambda file: vetted.append((file, [*hub.sent])))
    [(file, sent_before)] = vetted
    assert_holds(file, tensors)
    assert not sent_before


BULK = {"bulk": np.ones(2**22, np.float32)}
TERNARY = gguf.GGMLQuantizationType.TQ2_0, np.ones((4, 66), np.uint8)
REFUSALS = {
    "architecture 'mamba'": {"metadata": {"general.architecture": "mamba"}},
    "an embedding model": {"settings": {"pooling_type": 1}},
    re.escape(f"in {Path('o/r/m.gguf')} is TQ2_0"): {"tensors": {"blk.1.ffn_up.weight": TERNARY}},
    "has the tensor bulk": {"metadata": {"general.description": "long " * 2**17}},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_gguf_that_cannot_run_is_refused_from_its_header(hub, reference, tmp_path, message):
    changes = {"tensors": {}} | REFUSALS[message]
    changes["tensors"] = changes["tensors"] | BULK
    hub.files["m.gguf"] = save_gguf(tmp_path / "m.gguf", reference, **changes).read_bytes()
    with pytest.raises(BlockdraftError, match=message):
        Source("o/r")
    assert not hub.sent and hub.peeked < len(hub.files["m.gguf"]) / 2


def test_an_unknown_tokenizer_stops_a_download_unless_it_is_replaced(hub, reference, tmp_path):
    file = save_gguf(tmp_path / "m.gguf", reference, metadata={"tokenizer.ggml.pre": "unheard-of"})
    hub.files["m.gguf"] = file.read_bytes()
    with pytest.raises(BlockdraftError, match="unheard-of"):
        Source("o/r")
    assert not hub.sent
    assert Source("o/r", needs_tokenizer=False).path.name == "m.gguf"


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_sound_gguf_is_downloaded_with_or_without_ranges(hub, reference, tmp_path, has_ranges):
    divisors = {"rope_freqs.weight": np.full(reference.config.head_dim // 2, 2, np.float32)}
    data = save_gguf(tmp_path / "m.gguf", reference, tensors=divisors).read_bytes()
    hub.files["m.gguf"], hub.has_ranges = data, has_ranges
    assert Source("o/r").path.read_bytes() == data
    assert bool(hub.peeked) == has_ranges


def test_an_embedding_model_is_refused_before_its_weights(hub):
    hub.offer("model.safetensors")
    hub.files["config.json"] = b'{"model_type": "xlm-roberta"}'
    with pytest.raises(BlockdraftError, match="o/r is an embedding model"):
        Source("o/r")
    assert hub.sent == ["config.json"]


def test_a_missing_type_is_refused_with_those_that_exist(hub):
    hub.offer("config.json", "model.safetensors")
    with pytest.raises(BlockdraftError, match="no model in GGUF"):
        locate("o/r:Q4_0")
    hub.offer("m-Q4_K_M.gguf", *PARTS)
    with pytest.raises(BlockdraftError, match=r"no Q4_0 file; name one of Q4_K_M, Q6_K$"):
        locate("o/r:Q4_0")
    assert not hub.sent


def test_a_repository_without_a_model_is_refused(hub):
    hub.offer("README.md", "model.bin")
    with pytest.raises(BlockdraftError, match=r"has no config\.json or GGUF"):
        locate("o/r")
    assert not hub.sent


def test_a_checkpoint_is_its_small_files_the_indexed_shards_and_its_adapter(hub):
    shards = ["weights[1].safetensors", "parts/2.safetensors"]
    wanted = [*shards, "config.json", "adapter_config.json", "adapter_model.safetensors"]
    wanted += ["additional_chat_templates/tool_use.jinja", "model.safetensors.index.json"]
    hub.offer(*wanted, "model-old.safetensors", "m.gguf", "model.bin", "code.py", "onnx/a.json")
    hub.files[wanted[-1]] = json.dumps({"weight_map": dict(enumerate(shards))}).encode()
    hub.files["config.json"] = b"{}"
    folder = locate("o/r")
    assert sorted(hub.sent) == sorted(wanted)
    (folder / "adapter_model.safetensors").unlink()
    assert (locate("o/r") / "adapter_model.safetensors").exists()
    hub.down = True
    assert locate("o/r") == folder


def test_an_adapter_alone_is_found_again_without_the_hub(hub):
    hub.offer("adapter_config.json", "adapter_model.safetensors")
    folder, hub.down = locate("o/r", ["tokenizer.json"]), True
    assert locate("o/r", ["tokenizer.json"]) == folder


def test_paths_of_gguf_files(tmp_path):
    for name in ("sha256-12", "m-Q8_0.gguf", "mmproj-Q8_0.gguf"):
        (tmp_path / name).write_text("GGUF")
    assert locate(tmp_path / "sha256-12") == tmp_path / "sha256-12"
    assert locate(tmp_path) == tmp_path / "m-Q8_0.gguf"


@pytest.mark.parametrize(
    "name", ["absent.gguf", "models/absent.gguf", "m/model.safetensors", "./absent", "~/absent", ""]
)
def test_a_missing_file_is_called_missing(hub, name):
    with pytest.raises(BlockdraftError, match=f"^'{name}' does not exist"):
        locate(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("notes", "is not a folder"), ("paper", "is a PDF, not"), ("config.json", "give its folder")],
)
def test_another_file_is_called_what_it_is(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"%PDF-1.7" if name == "paper" else b"{}")
    with pytest.raises(BlockdraftError, match=message):
        locate(tmp_path / name)
