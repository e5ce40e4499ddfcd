"""`blockdraft generate`"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blockdraft.api.generation import Chunk
from blockdraft.api.options import Options
from blockdraft.cli.batch.answers import json_fault, print_answers, save_answers
from blockdraft.cli.batch.json_lines import JsonLines
from blockdraft.cli.batch.results import Results
from blockdraft.cli.batch.rows import open_rows
from blockdraft.cli.batch.spreadsheet import Spreadsheet
from blockdraft.cli.documents import joined, piped_text, read_document
from blockdraft.cli.flags import AnsweringFlags, PromptFiles, SamplingFlags, SystemFlag, grouped
from blockdraft.cli.terminal import fields_of, note, speed_line, stream_with_progress, write
from blockdraft.errors import BlockdraftError, first_line
from blockdraft.text.messages import Conversation
from blockdraft.text.prompts.template import PromptTemplate


@grouped
def generate(
    sampling: SamplingFlags,
    source: AnsweringFlags,
    prompt: Annotated[
        str | None,
        Argument(
            help="The prompt. It goes after any piped text, and before each row of --prompts."
        ),
    ] = None,
    system: SystemFlag = None,
    documents: Annotated[
        list[str] | None,
        Option(
            "--file", metavar="FILE", help="Put this file's text before the prompt; - is stdin."
        ),
    ] = None,
    files: PromptFiles = None,
    prompt_template: Annotated[
        str | None,
        Option(metavar="TEXT", help='Build each prompt from its row, as in "Classify: {Comment}".'),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Save the answers to --prompts as JSONL, CSV or TSV; resumes if it exists.",
        ),
    ] = None,
    json_schema: Annotated[
        str | None,
        Option(metavar="SCHEMA", help="Make the answer match a schema: JSON, or a file name."),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A stop string; may be given several times.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print each answer as a line of JSON.")] = False,
) -> None:
    """Answer a prompt, or each prompt of a file."""
    if out and not files:
        raise BlockdraftError("--out needs --prompts; to save one answer, use > FILE")
    if prompt_template is not None and not files:
        raise BlockdraftError("--prompt-template needs --prompts; give the file of its columns")
    if raw and system:
        raise BlockdraftError("a system prompt needs the chat template; drop --system or --raw")
    options = sampling.options(source.model, raw=raw, stop=stop, json_schema=_schema(json_schema))
    template = None if prompt_template is None else PromptTemplate(prompt_template)
    results = _results(out) if out else None
    piped = piped_text([*(documents or ()), *(files or ())])
    text = joined(*map(read_document, documents or ()), piped, prompt)
    if files:
        shared = text.rstrip("\r\n")
        with open_rows(
            files, lambda x: _with_system(x.surrounded(shared), system), template
        ) as rows:
            if results:
                with results.held():
                    save_answers(rows, source, options, results)
            else:
                print_answers(rows, source.llm(), options, as_json)
    elif text:
        asked = _with_system(Conversation([{"role": "user", "content": text}]), system)
        stream = stream_with_progress(source.llm(), text if raw else asked.messages, options)
        _show(stream, options, as_json)
    else:
        raise BlockdraftError("the prompt is empty; give some text, or --prompts FILE")


def _results(path: Path) -> Results:
    if (suffix := path.suffix.lower()) in (".xlsx", ".xls", ".ods", ".parquet"):
        raise BlockdraftError(f"cannot write {path}; name a .csv or a .jsonl file")
    return Spreadsheet(path) if suffix in (".csv", ".tsv") else JsonLines(path)


def _schema(given: str | None) -> Any:
    if given is None:
        return None
    try:
        schema = json.loads(given if given.lstrip().startswith("{") else read_document(given))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BlockdraftError(f"the schema is not JSON ({first_line(error)}); fix it") from error
    if not isinstance(schema, dict):
        raise BlockdraftError('the schema is not a JSON object; give one like {"type": "object"}')
    return schema


def _with_system(conversation: Conversation, system: str | None) -> Conversation:
    """Many templates take one system prompt, so a row's own follows in the same turn."""
    if not system:
        return conversation
    own, *later = conversation.messages
    if own["role"] != "system":
        own, later = {"role": "system", "content": ""}, conversation.messages
    first = own | {"content": joined(system, own["content"])}
    return Conversation([first, *later], conversation.tools)


def _show(stream: Iterator[Chunk], options: Options, as_json: bool) -> None:
    for chunk in stream:
        if not as_json:
            write(chunk.text + "\n" * bool(chunk.completion))
        if completion := chunk.completion:
            if as_json:
                write(json.dumps(fields_of(completion)) + "\n")
            note(speed_line(completion))
            if fault := json_fault(completion, options):
                raise fault
