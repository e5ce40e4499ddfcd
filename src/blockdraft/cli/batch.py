"""The rows of `generate --prompts`."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from blockdraft.text.prompts.layouts import Conversation
from blockdraft.text.prompts.reader import Row, read_rows


@contextmanager
def spooled(files: Sequence[str]) -> Iterator[tuple[int, Iterator[Row]]]:
    """The count of the rows, and the rows. All are checked first, and wait on disk."""
    with tempfile.TemporaryFile("w+") as spool:
        count = 0
        for file in files:
            for conversation, columns in read_rows(file, skip_unusable=False):
                print(
                    json.dumps([conversation.messages, conversation.tools, columns], default=str),
                    file=spool,
                )
                count += 1
        spool.seek(0)
        yield count, (Row(Conversation(*row[:2]), row[2]) for row in map(json.loads, spool))
