"""What earlier downloads left in the hub's cache or LM Studio's, which needs no network."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from blockdraft.formats.gguf.choice import Wanted, matching_gguf
from blockdraft.formats.gguf.reader import part_names
from blockdraft.formats.safetensors import weight_files
from blockdraft.formats.stores.lm_studio import lm_studio_folders

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def cached_repos() -> list[str]:
    from huggingface_hub import constants

    with suppress(OSError):  # It may be another user's.
        homes = Path(constants.HF_HUB_CACHE).glob("models--*")
        return [home.name.removeprefix("models--").replace("--", "/") for home in homes]
    return []


def snapshots(repo: str) -> list[Path]:
    """A folder for each commit of the main branch that files came from, the latest first."""
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE) / "--".join(["models", *repo.split("/")])
    if not (main := home / "refs" / "main").is_file():
        return []
    named = {ref.read_text("utf-8").strip() for ref in main.parent.rglob("[!.]*") if ref.is_file()}
    earlier = [folder for folder in home.glob("snapshots/*") if folder.name not in named]
    earlier.sort(key=lambda folder: -folder.stat().st_mtime)
    return [home / "snapshots" / main.read_text("utf-8").strip(), *earlier]


def cached_folder(repo: str, needs: Sequence[str] = ()) -> Path | None:
    return next((folder for folder in _copies(repo) if _is_whole(folder, needs)), None)


def cached_gguf(repo: str, tag: str, wanted: Wanted) -> Path | None:
    files = gguf_files(repo)
    name = matching_gguf([*files], tag, wanted)
    return files[name] if name else None


def gguf_files(repo: str) -> dict[str, Path]:
    """By their names in the repository. A split model counts once it has all its parts."""
    whole: dict[str, Path] = {}
    for folder in reversed(_copies(repo)):
        files = {x.relative_to(folder).as_posix() for x in folder.rglob("*.gguf") if x.exists()}
        whole |= {name: folder / name for name in files if files.issuperset(part_names(name))}
    return whole


def _copies(repo: str) -> list[Path]:
    return [*snapshots(repo), *filter(None, [lm_studio_folders().get(repo)])]


def _is_whole(folder: Path, needs: Sequence[str]) -> bool:
    if (folder / ADAPTER_WEIGHTS).exists() and not (folder / "config.json").exists():
        return True  # An adapter alone. Weights come last, and its base has the rest.
    names = ["config.json", *needs, *[ADAPTER_WEIGHTS] * (folder / "adapter_config.json").exists()]
    return all(file.exists() for file in [*map(folder.joinpath, names), *weight_files(folder)])
