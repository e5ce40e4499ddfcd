"""Finding checkpoints, against a hub of our own on loopback."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from blockdraft import BlockdraftError
from blockdraft.formats.gguf.choice import drafters_in
from blockdraft.formats.hub import locate

COMMIT = "a" * 40
QUANTS = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_XS.gguf", "m.BF16.gguf", "m-F16.gguf"]
QUANTS += ["mmproj-F16.gguf", "dflash-Q4_K_M.gguf", "m-Q8_0.gguf", "config.json", "README.md"]
PARTS = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if self.server.down:
            return self.send_error(400)
        if "/resolve/" in path:
            name = path.split("/", 5)[5]
            body = files[name].encode()
            self.server.sent += [name] * (self.command == "GET")
        elif "/tree/main" in path:
            entries = [{"path": k, "size": len(v), "oid": digest(v)} for k, v in files.items()]
            body = json.dumps([entry | {"type": "file"} for entry in entries]).encode()
        elif "/tree/" in path:
            return self.send_error(404)  # As some mirrors do.
        else:
            siblings = [{"rfilename": name} for name in [*files, "not_mirrored.json"]]
            body = json.dumps({"id": "o/r", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", digest(body.decode()))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sent, server.down = {}, [], False
        server.offer = lambda *names: server.files.update({name: name for name in names})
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
    hub.files[wanted[-1]] = json.dumps({"weight_map": dict(enumerate(shards))})
    hub.files["config.json"] = "{}"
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
    (tmp_path / "notes").write_text("Something else")
    assert locate(tmp_path / "sha256-12") == tmp_path / "sha256-12"
    assert locate(tmp_path) == tmp_path / "m-Q8_0.gguf"
    for name in (tmp_path / "notes", "absent.gguf", "models/absent.gguf"):
        with pytest.raises(BlockdraftError, match="not a folder or a GGUF file"):
            locate(name)
