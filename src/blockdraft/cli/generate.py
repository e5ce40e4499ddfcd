"""`blockdraft generate`"""

import json
import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from blockdraft.cli.flags import ModelFlags, PromptFiles, SamplingFlags, grouped
from blockdraft.cli.terminal import note, speed_line, write
from blockdraft.errors import BlockdraftError
from blockdraft.text.prompts.reader import read_prompts
from blockdraft.text.tokenizer import Prompt


@grouped
def generate(
    sampling: SamplingFlags,
    source: ModelFlags,
    prompt: Annotated[str | None, Argument(help="By default, standard input.")] = None,
    files: PromptFiles = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print an object for each prompt.")] = False,
) -> None:
    """Answer a prompt, or each prompt of a file."""
    options = sampling.options(raw=raw, stop=stop)
    prompts = _prompts(prompt, files)
    llm = source.llm()
    streams = []
    for number, each in enumerate(prompts, 1):  # Every prompt is checked before any is answered.
        try:
            streams.append(llm.stream(each, **options))
        except BlockdraftError as error:
            raise BlockdraftError(f"prompt {number}: {error}" if files else error) from error

    for stream in streams:
        for chunk in stream:
            if not as_json:
                write(chunk.text + "\n" * bool(chunk.completion))
            if completion := chunk.completion:
                if as_json:
                    record = {k: v for k, v in vars(completion).items() if v is not None}
                    write(json.dumps(record) + "\n")
                note(speed_line(completion))


def _prompts(prompt: str | None, files: list[str] | None) -> Sequence[Prompt]:
    if files and prompt is not None:
        raise BlockdraftError("both a prompt and --prompts were given; drop one")
    if files:
        # Skipping a row would shift every later answer against its prompt.
        return [each for file in files for each in read_prompts(file, skip_unusable=False).prompts]
    if prompt is None and sys.stdin and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not prompt:
        raise BlockdraftError("the prompt is empty; give some text, or --prompts FILE")
    return [prompt]
