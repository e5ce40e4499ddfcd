"""`blockdraft doctor`"""

import json
from dataclasses import asdict
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from blockdraft.cli.flags import DrafterFlags, JsonFlag, PromptFiles, ThinkingFlag, grouped
from blockdraft.cli.terminal import note, write
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.eight_bit import in_eight_bits
from blockdraft.evaluation.doctor.examination import MAX_PROMPTS, Diagnosis, examine
from blockdraft.files import creating, require_unused
from blockdraft.text.prompts.reader import read_prompts


@grouped
def doctor(
    source: DrafterFlags,
    files: PromptFiles = None,
    thinking: ThinkingFlag = None,
    fix_to: Annotated[Path | None, Option(help="Write a repaired drafter to this folder.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find out why a drafter does not make its model faster.

    The exit status is 1 if it finds a problem.
    """
    if fix_to:
        require_unused(fix_to, "--fix-to")
    sets = [read_prompts(file, MAX_PROMPTS).conversations for file in files or ()]
    prompts = [prompt for prompt in chain(*zip_longest(*sets)) if prompt][:MAX_PROMPTS]
    model = source.load()
    diagnosis = examine(model, model.find_drafter(source.drafter), prompts, thinking)
    if as_json:
        findings = [asdict(finding) for finding in diagnosis.findings]
        taus = {"tau": diagnosis.tau, "recorded_tau": diagnosis.recorded_tau}
        write(json.dumps({"findings": findings} | taus) + "\n")
    else:
        _print(diagnosis)

    if fix_to and (repaired := diagnosis.repaired):
        tensors = {name: repaired.tensors[name] for name in repaired.tensors.shapes}
        if repaired.config.arch == "relay":
            tensors = in_eight_bits(tensors)
        with creating(fix_to) as folder:
            save_drafter(folder, repaired.fields.values, tensors, repaired.side.values)
        note(f"wrote the repaired drafter to {fix_to}")
    elif fix_to:
        note(f"no change to config.json helps, so {fix_to} was not written")
    raise typer.Exit(int(bool(diagnosis.findings)))


def _print(diagnosis: Diagnosis) -> None:
    if diagnosis.tau:
        recorded = f" ({diagnosis.recorded_tau} in training)" if diagnosis.recorded_tau else ""
        tau = f"{diagnosis.tau:.2f} tokens per forward pass{recorded}"
        write(f"The acceptance length τ of the drafter alone is {tau}.\n")
    for number, finding in enumerate(diagnosis.findings, 1):
        write(f"{number}. {finding.cause}: {finding.evidence}.\n   Fix: {finding.fix}.\n")
    if not diagnosis.findings:
        write("Nothing is wrong.\n")
