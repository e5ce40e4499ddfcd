"""`blockdraft generate`"""

import json
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from blockdraft.api.generation import Chunk
from blockdraft.api.options import Options
from blockdraft.cli.batch import spooled
from blockdraft.cli.documents import PipedText, joined, read_document
from blockdraft.cli.flags import ModelFlags, PromptFiles, SamplingFlags, grouped
from blockdraft.cli.terminal import note, speed_line, write
from blockdraft.errors import BlockdraftError


@grouped
def generate(
    sampling: SamplingFlags,
    source: ModelFlags,
    prompt: Annotated[str | None, Argument(help="It follows any text that is piped in.")] = None,
    documents: Annotated[
        list[str] | None,
        Option("--file", metavar="FILE", help="Put this text before the prompt; - is stdin."),
    ] = None,
    files: PromptFiles = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print an object for each prompt.")] = False,
) -> None:
    """Answer a prompt, or each prompt of a file."""
    options = sampling.options(raw=raw, stop=stop)
    named = [*(documents or ()), *(files or ())]
    piped = PipedText(awaited=prompt is None and not named, read_elsewhere=named)
    text = joined(*map(read_document, documents or ()), piped.text, prompt)
    if files:
        with spooled(files) as (_, rows):
            llm = source.llm()
            for number, (conversation, _) in enumerate(rows, 1):
                asked = conversation.surrounded(text)
                try:
                    stream = llm.stream(asked.messages, **options | Options(tools=asked.tools))
                except BlockdraftError as error:
                    raise BlockdraftError(f"row {number}: {error}") from error
                _show(stream, as_json)
    elif text:
        _show(source.llm().stream(text, **options), as_json)
    else:
        raise BlockdraftError("the prompt is empty; give some text, or --prompts FILE")
    piped.check_none_came_late()


def _show(stream: Iterator[Chunk], as_json: bool) -> None:
    for chunk in stream:
        if not as_json:
            write(chunk.text + "\n" * bool(chunk.completion))
        if completion := chunk.completion:
            if as_json:
                record = {k: v for k, v in vars(completion).items() if v is not None}
                write(json.dumps(record) + "\n")
            note(speed_line(completion))
