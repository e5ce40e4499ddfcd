"""Ollama's store: a manifest for each name, whose layers are files named by their hashes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.formats.stores import Modelfile, Stored

STORE = "Ollama"
MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # Of its installer for Linux.
_TREES = ("manifests-v2", "manifests")  # Later releases write the first, and read both.
_OWN_PREFIX = re.compile(r"^((registry\.ollama\.ai|ollama\.com)/(?=.*/))?(library/)?", re.I)


def full_name(name: str) -> str:
    """As Ollama lists it: with a tag, and without its own registry."""
    name = _OWN_PREFIX.sub("", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def ollama_models() -> Iterator[Stored]:
    return (_read(name, path) for name, path in _named_manifests().items())


def ollama_model(name: str) -> Stored | None:
    """Ollama's names ignore case."""
    wanted, manifests = full_name(name).lower(), _named_manifests()
    return next((_read(x, manifests[x]) for x in manifests if x.lower() == wanted), None)


def other_tags(name: str) -> list[str]:
    """The names that differ from this one in their tags alone."""
    family = full_name(name).lower().rpartition(":")[0]
    return [x for x in _named_manifests() if x.lower().rpartition(":")[0] == family]


def manifests_in(store: Path) -> Iterator[Path]:
    for tree in _TREES:
        with suppress(OSError):  # The service's store may be closed to this user.
            yield from sorted(filter(Path.is_file, store.glob(f"{tree}/*/*/*/[!.]*")))


class Manifest:
    """It and its methods raise one of `MALFORMED` for what Ollama would not have written."""

    def __init__(self, path: Path) -> None:
        self._blobs = path.parents[4] / "blobs"
        self._values = self._runnable(json.loads(path.read_bytes()))
        self._layers = self._values.get("layers") or []

    def files(self, kind: str) -> list[Path]:
        return [self._blob(x) for x in self._layers if x["mediaType"].endswith(f".{kind}")]

    def text(self, kind: str) -> str:
        return next((file.read_text("utf-8") for file in self.files(kind)), "")

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self._blob(self._values["config"]).read_bytes()))

    def _runnable(self, values: Any) -> Any:
        """A list has a manifest for each of Ollama's engines. Not all need have been pulled."""
        for child in sorted(values.get("manifests", ()), key=lambda x: x.get("format") != "gguf"):
            if child.get("layers"):
                return child
            if (file := self._blob(child)).exists():
                return json.loads(file.read_bytes())
        return values

    def _blob(self, layer: Any) -> Path:
        if not re.fullmatch(r"sha256[:-]\w+", layer["digest"]):
            raise ValueError("a layer's digest is no hash")
        return self._blobs / str(layer["digest"]).replace(":", "-")


def manifests_of(blob: Path) -> Iterator[Manifest]:
    """Those whose model is these weights."""
    for path in manifests_in(blob.parent.parent):
        with suppress(*MALFORMED):
            if blob in (manifest := Manifest(path)).files("model"):
                yield manifest


def drafts_for(blob: Path) -> Iterator[Path]:
    """What the Modelfiles of these weights name as DRAFT."""
    for manifest in manifests_of(blob):
        with suppress(*MALFORMED):
            yield from filter(Path.is_file, manifest.files("draft"))


def checked_path(model: Stored) -> Path:
    if model.obstacle:
        raise BlockdraftError(f"{model.name} {model.obstacle}")
    return model.path


def closed_stores() -> Iterator[str]:
    """What to tell a user from whom one is closed, since it would look empty."""
    for store in _stores():
        try:
            for tree in _TREES:
                with suppress(FileNotFoundError, NotADirectoryError):
                    next((store / tree).iterdir(), None)
        except OSError as error:
            remedy = "get access, as by joining the group ollama"
            yield f"Ollama's store in {store} cannot be read ({error.strerror}); {remedy}"


def _stores() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    stores = [given] if given else ["~/.ollama/models", _SERVICE_STORE]
    return [Path(os.path.expanduser(store)) for store in stores]  # noqa: PTH111 (never raises)


def _named_manifests() -> dict[str, Path]:
    named: dict[str, Path] = {}
    for store in _stores():
        for path in manifests_in(store):
            named.setdefault(full_name("{}/{}/{}:{}".format(*path.parts[-4:])), path)
    return named


def _read(name: str, path: Path) -> Stored:
    def ruled_out(obstacle: str, size: int = 0) -> Stored:
        return Stored(name, path, size, 0, STORE, obstacle=obstacle)

    try:
        manifest = Manifest(path)
        weights, tensors = manifest.files("model"), manifest.files("tensor")
        size = sum(file.stat().st_size for file in [*weights, *tensors])
        if len(weights) != 1:
            return ruled_out("is not one GGUF file on this machine; pull a tag that is", size)
        if manifest.files("adapter"):
            return ruled_out("has an adapter, which cannot be applied to GGUF; merge it", size)
        messages = json.loads(manifest.text("messages") or "[]")
        modelfile = Modelfile(
            manifest.text("system"),
            [{"role": x["role"], "content": x["content"]} for x in messages or ()],
            dict(json.loads(manifest.text("params") or "{}")),
        )
        return Stored(name, weights[0], size, path.stat().st_mtime, STORE, modelfile)
    except PermissionError as error:
        return ruled_out(f"cannot be read; get permission to read {error.filename}")
    except MALFORMED:
        return ruled_out("is incomplete or damaged in Ollama's store; pull it again")
