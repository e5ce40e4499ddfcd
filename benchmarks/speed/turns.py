"""Engines that take turns step by step, so that a machine's drift touches all of them alike."""

import time


def decode_by_turns(engines, requests):
    """Each engine's jobs, and its seconds after prefill. The one furthest behind steps next."""
    jobs = {engine: [engine.submit(request) for request in requests] for engine in engines}
    seconds = dict.fromkeys(engines, 0.0)
    while running := [engine for engine in engines if engine.jobs]:
        engine = min(running, key=lambda x: sum(len(job.tokens) for job in jobs[x]))
        decodes, started = not any(job.prefilling for job in engine.jobs), time.perf_counter()
        engine.step()
        seconds[engine] += decodes * (time.perf_counter() - started)
    return [(jobs[engine], seconds[engine]) for engine in engines]
