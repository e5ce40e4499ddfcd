"""Turning a hub id or a path into a checkpoint on this machine: a folder, or a GGUF file."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blockdraft.errors import BlockdraftError, Unavailable, first_line
from blockdraft.formats.gguf.choice import DEFAULT_TYPES, MODELS, Wanted, choose_gguf, matching_gguf
from blockdraft.formats.gguf.reader import is_gguf, part_names
from blockdraft.formats.safetensors import WEIGHTS, weight_files

logger = logging.getLogger(__name__)

# Data only: no pickles and no code.
_SMALL_FILES = ("chat_template.jinja", "merges.txt", "tokenizer.model")
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def locate(
    name: str | os.PathLike[str], needs: Sequence[str] = (), wanted: Wanted = MODELS
) -> Path:
    """Find a checkpoint, going to the network only if the cache lacks weights or `needs`.

    `owner/repo:Q4_K_M` names one of a repository's GGUF files.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.is_dir() and str(name):
        return _within(path, wanted)
    if is_gguf(path):
        return path
    is_hub_id = isinstance(name, str) and not name.startswith((".", "/", "~"))
    repo, _, tag = str(name).partition(":")
    if not is_hub_id or path.exists() or repo.lower().endswith(".gguf"):
        raise BlockdraftError(
            f"{name} is not a folder or a GGUF file; give a checkpoint's path or its hub id"
        )
    snapshot = _snapshot(repo)
    if snapshot and not tag and _is_whole(snapshot, needs):
        return snapshot
    if snapshot and (file := _cached_gguf(snapshot, tag or DEFAULT_TYPES[0], wanted)):
        return file
    try:
        return download(repo, tag, wanted, announce=True)
    except BlockdraftError:
        # Only the hub can tell whether it has a more usual type than the cached one.
        if snapshot and not tag and (file := _cached_gguf(snapshot, "", wanted)):
            return file
        raise


def _within(folder: Path, wanted: Wanted) -> Path:
    """A folder that holds only GGUF files, as LM Studio's do, stands for one of them."""
    files = [path.name for path in folder.glob("*.gguf")]
    if not files or any(folder.glob("*.safetensors")):
        return folder
    return folder / choose_gguf(files, "", folder, wanted)


def _snapshot(repo: str) -> Path | None:
    """The folder in the hub's cache that holds what was last downloaded from a repository."""
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise BlockdraftError(
            f"{repo!r} is neither a folder nor a hub id; give a path, or owner/name"
        ) from error
    home = Path(constants.HF_HUB_CACHE) / "--".join(["models", *repo.split("/")])
    main = home / "refs" / "main"
    return home / "snapshots" / main.read_text().strip() if main.is_file() else None


def _is_whole(folder: Path, needs: Sequence[str]) -> bool:
    if (folder / _ADAPTER_WEIGHTS).exists() and not (folder / "config.json").exists():
        return True  # An adapter alone. Weights come last, and its base has the rest.
    names = ["config.json", *needs, *[_ADAPTER_WEIGHTS] * (folder / _ADAPTER_CONFIG).exists()]
    return all(file.exists() for file in [*map(folder.joinpath, names), *weight_files(folder)])


def _cached_gguf(folder: Path, tag: str, wanted: Wanted) -> Path | None:
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
    name = matching_gguf(files, tag, wanted)
    return folder / name if name and set(part_names(name)) <= set(files) else None


def download_size(repo: str, deadline: float) -> int | None:
    """The bytes of a repository's weights: None if they are here, and 0 if the hub does not say.

    It gives up at `deadline`, on the monotonic clock, even if a name server hangs.
    """
    if (snapshot := _snapshot(repo)) and _is_whole(snapshot, ()):
        return None
    from huggingface_hub import HfApi

    answer = Future[Any]()

    def ask() -> None:
        try:
            answer.set_result(HfApi().model_info(repo, timeout=30, files_metadata=True).siblings)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    with _reaching(repo):
        files = answer.result(deadline - time.monotonic()) or ()
    return sum(x.size or 0 for x in files if x.rfilename.endswith(".safetensors"))


def download(repo: str, tag: str = "", wanted: Wanted = MODELS, *, announce: bool = False) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    with _reaching(repo):
        HfApi().model_info(repo, timeout=30)  # Fails at once where a download would retry.
        files = HfApi().list_repo_files(repo)  # On a mirror, the info may name files that it lacks.

    def fetch(names: Sequence[str]) -> Path:
        # `snapshot_download` would list the files again, by commit, which some mirrors cannot do.
        with _reaching(repo):
            for name in filter(files.__contains__, names):
                hf_hub_download(repo, name)
        if not (folder := _snapshot(repo)):
            raise BlockdraftError(f"{repo} has no config.json or GGUF file; name another model")
        return folder

    suffixes = {Path(name).suffix for name in files}
    if tag or (".gguf" in suffixes and ".safetensors" not in suffixes):
        name = choose_gguf(files, tag, repo, wanted)
        logger.info("downloading %s from %s", name, repo)
        return fetch(part_names(name)) / name

    if announce:
        logger.info("downloading %s", repo)
    folder = fetch([name for name in files if _is_small(name)])
    # Weights come last, so that a snapshot which has them is whole.
    shards = [path.relative_to(folder).as_posix() for path in weight_files(folder)]
    weights = [WEIGHTS] if WEIGHTS in files else [x for x in shards if x.endswith(".safetensors")]
    return fetch([*weights, _ADAPTER_WEIGHTS])


def _is_small(name: str) -> bool:
    if "/" in name:
        return name.startswith("additional_chat_templates/") and name.endswith(".jinja")
    return name.endswith(".json") or name in _SMALL_FILES


@contextmanager
def _reaching(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except Exception as error:  # The hub's HTTP client has an exception tree of its own.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise BlockdraftError(
                f"{repo} is not a folder, and the hub has no such model open to you; "
                "check the name, or run `hf auth login` if it is gated"
            ) from error
        raise Unavailable(
            f"cannot download {repo} ({first_line(error)}); "
            "check the connection, or give a local folder"
        ) from error
