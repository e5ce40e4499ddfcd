"""Examining a draft model, which has no settings to get wrong: does it pay on these prompts?"""

from collections.abc import Sequence

from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.engine.propose.sources.base import GuessSource
from blockdraft.errors import BlockdraftError
from blockdraft.evaluation.bench.race import race
from blockdraft.evaluation.bench.suites import load_suites, request_of
from blockdraft.evaluation.doctor.examination import MAX_PROMPTS, Diagnosis, Finding
from blockdraft.text.messages import Conversation

_ANSWER_TOKENS = 64
_SECONDS = 20


def examine_draft_model(
    model: Model, source: GuessSource, prompts: Sequence[Conversation], thinking: bool | None
) -> Diagnosis:
    """Without `prompts`, it uses the built-in ones."""
    options = Options(max_tokens=_ANSWER_TOKENS, thinking=thinking)
    prompts = prompts or load_suites((), (), MAX_PROMPTS)[0].conversations
    proposers = {"with": model.drafting.combined(source), "without": model.drafting.combined()}
    results = race(model, proposers, (request_of(model, x, options) for x in prompts), _SECONDS)
    if not results:
        raise BlockdraftError("the model's answers end at once, or loop; give other --prompts")
    ours, lookup = results["with"], results["without"]
    evidence = (
        f"the speed-up is {ours.speedup:.2f}× with the draft model and {lookup.speedup:.2f}× "
        "without, so its guesses are too often wrong, or cost too much on this machine"
    )
    fix = (
        "name a smaller model that knows the language of these prompts with --drafter, "
        f"or run `blockdraft train {model.target.identity.name} --out DIR`"
    )
    findings = [] if ours.beats(lookup) else [Finding("draft_model", evidence, fix, 0)]
    return Diagnosis(findings, ours.tau, subject="the draft model with lookup")
