"""What `--model` names, found on this machine but not yet loaded."""

import hashlib
import logging
import os
from pathlib import Path

from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.reader import GgufFile, is_gguf, part_names
from blockdraft.formats.hub import locate
from blockdraft.formats.safetensors import weight_files
from blockdraft.models.checkpoint import TargetCheckpoint
from blockdraft.models.generation import sampling_defaults
from blockdraft.models.sources.folder import base_folder
from blockdraft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
# What decides a folder's answers, beside its weights. Other files may come and go.
_DECISIVE_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *(*_TOKENIZER_FILES, "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.j*", "additional_chat_templates/*.jinja"),
)


class Source:
    """A GGUF file or a folder."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.path = os.fspath(name), locate(name, _TOKENIZER_FILES)
        self.gguf = GgufFile(self.path) if is_gguf(self.path) else None
        self._base = self.path if self.gguf else base_folder(self.path)
        if not self.gguf:
            Fields.read(self._base / "config.json")  # Its absence best shows a wrong folder.
        elif not self.name.endswith(self.path.name):
            logger.info("using %s from %s", self.path.name, self.name)

    def checkpoint(self) -> TargetCheckpoint:
        return TargetCheckpoint(self.name, self.gguf or self.path)

    def tokenizer(self) -> Tokenizer:
        if self.gguf:
            return Tokenizer.from_gguf(self.gguf)
        return Tokenizer.load(self._first_with(*_TOKENIZER_FILES))

    def sampling_defaults(self) -> dict[str, float]:
        return sampling_defaults(self.gguf or self._first_with("generation_config.json"))

    def _first_with(self, *names: str) -> Path:
        """An adapter's folder may leave these to its base's."""
        return self.path if any((self.path / name).exists() for name in names) else self._base


def model_digest(name: str) -> str:
    """Of all that a model's files hold, whatever it is called and wherever it lies."""
    if is_gguf(path := locate(name, _TOKENIZER_FILES)):
        files = [*map(path.with_name, part_names(path.name))]
    else:
        folders = dict.fromkeys([path, base := base_folder(path)])
        small = (x for y in folders for kind in _DECISIVE_FILES for x in sorted(y.glob(kind)))
        files = [*small, *weight_files(base)]
    whole = hashlib.sha256()
    for part in filter(Path.is_file, files):  # Loading says what is missing.
        with part.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
