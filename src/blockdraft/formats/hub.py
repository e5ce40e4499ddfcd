"""Turning a hub id or a folder name into a local folder."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from blockdraft.errors import BlockdraftError, first_line
from blockdraft.formats.safetensors import weight_files

logger = logging.getLogger(__name__)

# Data only: no pickles and no code.
_SMALL_FILES = ["*.json", "chat_template.jinja", "merges.txt", "tokenizer.model"]
_UNWANTED = ["*/*"]


def locate(name: str | os.PathLike[str], needs: Sequence[str] = ()) -> Path:
    """Find a checkpoint, going to the network only if the cache lacks weights or `needs`."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.is_dir() and str(name):
        return path
    if not isinstance(name, str) or path.exists() or name.startswith((".", "/", "~")):
        raise BlockdraftError(f"{name} is not a folder; give a checkpoint's folder or its hub id")
    return _cached(name, needs) or _download(name)


def _cached(repo: str, needs: Sequence[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(repo, "config.json")
    except HFValidationError as error:
        raise BlockdraftError(
            f"{repo!r} is neither a folder nor a hub id; give a folder, or owner/name"
        ) from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    whole = all(file.exists() for file in [*map(folder.joinpath, needs), *weight_files(folder)])
    return folder if whole else None


def _download(repo: str) -> Path:
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        HfApi().model_info(repo, timeout=30)  # Fails at once where a download would retry.
        logger.info("downloading %s", repo)
        # Weights come last, so that a snapshot which has them is whole.
        for wanted in (_SMALL_FILES, ["model*.safetensors"]):
            folder = snapshot_download(repo, allow_patterns=wanted, ignore_patterns=_UNWANTED)
        return Path(folder)
    except Exception as error:  # The hub's HTTP client has an exception tree of its own.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise BlockdraftError(
                f"{repo} is not a folder, and the hub has no such model open to you; "
                "check the name, or run `hf auth login` if it is gated"
            ) from error
        raise BlockdraftError(
            f"cannot download {repo} ({first_line(error)}); "
            "check the connection, or give a local folder"
        ) from error
