"""Turning a name or a path into a checkpoint on this machine: a folder, or a GGUF file."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

from blockdraft.errors import BlockdraftError, first_line
from blockdraft.formats.binary import kind_of
from blockdraft.formats.gguf.choice import DEFAULT_TYPES, MODELS, Wanted, choose_gguf
from blockdraft.formats.gguf.reader import GgufFile, is_gguf, part_names
from blockdraft.formats.gguf.remote import RemoteGguf
from blockdraft.formats.hub_cache import ADAPTER_WEIGHTS, cached_folder, cached_gguf, snapshots
from blockdraft.formats.safetensors import WEIGHTS, weight_files
from blockdraft.formats.stores.ollama import checked_path, closed_stores, ollama_model, other_tags

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Raises if a model is not worth its download. A folder has all its files but the weights.
Vet = Callable[[Path | GgufFile], object]

# Data only: no pickles and no code.
_SMALL_FILES = ("chat_template.jinja", "merges.txt", "tokenizer.model")
_WEIGHT_SUFFIXES = (".gguf", ".safetensors")
_OLLAMA_NAME = re.compile(r"\w[\w.-]+:[\w.-]+")  # A repository would have an owner.
_DOWNLOADS_AT_ONCE = 4
_TIMEOUT_SECONDS = 30


def locate(
    name: str | os.PathLike[str],
    needs: Sequence[str] = (),
    wanted: Wanted = MODELS,
    vet: Vet | None = None,
) -> Path:
    """Find a checkpoint, going to the network only if the cache lacks weights or `needs`.

    `owner/repo:Q4_K_M` names one of a repository's GGUF files, and `name:tag` one of Ollama's.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.is_dir() and str(name):
        return _within(path, wanted)
    if is_gguf(path):
        return path
    if path.is_file():
        raise _not_a_checkpoint(path)
    repo, _, tag = str(name).partition(":")
    is_name = isinstance(name, str) and not path.anchor  # The colon in C:\ starts no tag.
    if is_name:
        if not tag and (folder := cached_folder(repo, needs)):
            return folder
        if file := cached_gguf(repo, tag or DEFAULT_TYPES[0], wanted):
            return file
        if model := ollama_model(str(name)):
            return checked_path(model)
        if _OLLAMA_NAME.fullmatch(str(name)):
            raise _not_in_ollama(str(name))
    if not (is_name and _is_hub_id(repo)):
        state = "is not a folder or a file" if str(name) and path.exists() else "does not exist"
        raise BlockdraftError(f"'{name}' {state}; give a model's path, or its hub id as owner/name")
    try:
        return download(repo, tag, wanted, vet, announce=True)
    except BlockdraftError as error:
        # Only the hub can tell whether it has a more usual type than the cached one.
        if not tag and (file := cached_gguf(repo, "", wanted)):
            return file
        if other_tags(str(name)):
            raise _not_in_ollama(str(name)) from error
        raise


def _not_in_ollama(name: str) -> BlockdraftError:
    remedy = f"give {' or '.join(near)}" if (near := other_tags(name)) else "see `blockdraft list`"
    lack = f"Ollama's store has no {name}; {remedy}, or run `ollama pull` first"
    return BlockdraftError(next(closed_stores(), lack))


def _within(folder: Path, wanted: Wanted) -> Path:
    """A folder that holds only GGUF files, as LM Studio's do, stands for one of them."""
    files = [path.name for path in folder.glob("*.gguf")]
    if not files or any(folder.glob("*.safetensors")):
        return folder
    return folder / choose_gguf(files, "", folder, wanted)


def _not_a_checkpoint(file: Path) -> BlockdraftError:
    if file.suffix in (".safetensors", ".json") and file.with_name("config.json").exists():
        return BlockdraftError(f"{file} is only a part of a model; give its folder")
    with file.open("rb") as stream:
        kind = kind_of(stream.read(1 << 16))
    return BlockdraftError(
        f"{file} is {f'{kind.name}, ' if kind else ''}not a folder or a GGUF file; "
        "give a model's path or its hub id"
    )


def _is_hub_id(repo: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except HFValidationError:
        return False
    return not repo.lower().endswith(_WEIGHT_SUFFIXES)


def download_size(
    repo: str, needs: Sequence[str] = (), patience: float | None = None
) -> int | None:
    """The bytes of a repository's weights: None if they are here, and 0 if the hub does not say.

    After `patience` seconds it raises TimeoutError, even if a name server hangs.
    """
    if cached_folder(repo, needs):
        return None
    from huggingface_hub import HfApi

    info = _begin(lambda: HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS, files_metadata=True))
    if not wait([info], patience).done:
        raise TimeoutError
    with _reaching(repo):
        files = info.result().siblings or ()
    return sum(x.size or 0 for x in files if x.rfilename.endswith(".safetensors"))


def download(
    repo: str,
    tag: str = "",
    wanted: Wanted = MODELS,
    vet: Vet | None = None,
    *,
    announce: bool = False,
) -> Path:
    from huggingface_hub import HfApi

    with _reaching(repo):
        HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS)  # Fails where a download would retry.
        files = HfApi().list_repo_files(repo)  # On a mirror, the info may name files that it lacks.

    suffixes = {Path(name).suffix for name in files}
    if tag or (".gguf" in suffixes and ".safetensors" not in suffixes):
        parts = part_names(choose_gguf(files, tag, repo, wanted))
        if missing := [part for part in parts if part not in files]:
            raise BlockdraftError(f"{repo} lacks the part {missing[0]}; name another :TYPE")
        if vet:
            with contextlib.suppress(_NoRanges):
                vet(RemoteGguf(Path(repo, parts[0]), partial(_read_range, repo)))
        logger.info("downloading %s from %s", parts[0], repo)
        return _fetch(repo, parts) / parts[0]

    if announce:
        logger.info("downloading %s", repo)
    folder = _fetch(repo, [name for name in files if _is_small(name)])
    if vet:
        vet(folder)
    # Weights come last, so that a snapshot which has them is whole.
    shards = [path.relative_to(folder).as_posix() for path in weight_files(folder)]
    weights = [WEIGHTS] if WEIGHTS in files else [x for x in shards if x.endswith(".safetensors")]
    return _fetch(repo, [name for name in (*weights, ADAPTER_WEIGHTS) if name in files])


def _fetch(repo: str, names: list[str]) -> Path:
    """`snapshot_download` would list the files again, by commit, which some mirrors cannot do."""
    from huggingface_hub import hf_hub_download

    waiting = iter(queue := [*names])

    def work() -> None:
        for name in waiting:
            hf_hub_download(repo, name)

    try:
        with _reaching(repo):
            workers = {_begin(work) for _ in names[:_DOWNLOADS_AT_ONCE]}
            while workers:
                done, workers = wait(workers, 0.1)  # On Windows, Ctrl-C does not end a wait.
                for worker in done:
                    worker.result()
    finally:
        queue.clear()  # After a failure or Ctrl-C, no other download starts.
    if not (folders := snapshots(repo)):
        raise BlockdraftError(f"{repo} has no config.json or GGUF file; name another model")
    return folders[0]


def _begin(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread, since an executor's would keep the process from ending."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _NoRanges(Exception):
    """A part of a file cannot be had. The download may yet work, or else says why it does not."""


def _read_range(repo: str, path: Path, start: int, end: int) -> tuple[bytes, int]:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repo, path.relative_to(repo).as_posix())
    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    try:
        with get_session().stream(
            "GET",
            url,
            headers=build_hf_headers() | headers,
            follow_redirects=True,
            timeout=_TIMEOUT_SECONDS,
        ) as response:
            # Without this header, the body is an error or the whole file, and is not read.
            size = int(response.raise_for_status().headers["Content-Range"].rpartition("/")[2])
            return response.read(), size
    except Exception as error:
        raise _NoRanges from error


def _is_small(name: str) -> bool:
    if "/" in name:
        return name.startswith("additional_chat_templates/") and name.endswith(".jinja")
    return name.endswith(".json") or name in _SMALL_FILES


@contextlib.contextmanager
def _reaching(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except Exception as error:  # The hub's HTTP client has an exception tree of its own.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise BlockdraftError(
                f"{repo} is not a folder, and the hub has no such model open to you; "
                "check the name with `blockdraft list`, or run `hf auth login` if it is gated"
            ) from error
        raise BlockdraftError(
            f"cannot download {repo} ({first_line(error)}); "
            "check the connection, or give a local folder"
        ) from error
