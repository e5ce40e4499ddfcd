import json
from html.parser import HTMLParser

import datasets
import huggingface_hub
import numpy as np
import pytest
from servers import server_thread

from blockdraft.api.options import build_request
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.tree import Tree
from blockdraft.evaluation.bench.comparison import score
from blockdraft.evaluation.bench.modes import Outcome
from blockdraft.evaluation.bench.suites import PAPER_SETS, lengthened, load_suites
from blockdraft.evaluation.endpoint import Endpoint
from blockdraft.serving.limits import Limits
from blockdraft.text.messages import Conversation

MARKUP = "<script>alert(1)</script> $x^"


@pytest.fixture
def bench(cli, folder, drafter_folder, tmp_path):
    prompts = tmp_path / "set $a_.txt"
    prompts.write_text(f"One\nTwo\n{MARKUP}\n")
    shared = ["--model", folder, "--drafter", drafter_folder, "--max-tokens", 16, "--threads", 1]
    return lambda *more: cli("bench", *shared, "--prompts", prompts, *more)


def trial(plain_seconds, own_seconds, passes=(3, 1, 2, 3, 1)):
    tokens = list(range(sum(passes) + 1))
    return {
        "plain": Outcome("", len(tokens), 0, 0, plain_seconds, tokens, [1] * sum(passes)),
        "own": Outcome("", len(tokens), 0, 0, own_seconds, tokens, list(passes)),
    }


def test_a_score_is_the_mean_over_sets_without_loops():
    loop = trial(1, 0.01, [10] * 5)
    loop["plain"].token_ids[:] = [7] * 51
    result = score([[trial(2, 1), trial(4, 1), loop], [trial(1, 1)]], "own")
    assert (result.speedup, result.tau, result.acceptance[:3]) == (2, 2, [0.6, 0.4, 0])


@pytest.mark.parametrize("together", [1, 4])
def test_equal_speeds_give_an_interval_that_holds_one_nineteen_times_in_twenty(together):
    random = np.random.default_rng(0)
    intervals = [
        score([[trial(*random.lognormal(0, 0.1, 2)) for _ in range(6)] * together], "own").interval
        for _ in range(400)
    ]
    assert 0.92 < np.mean([low < 1 < high for low, high in intervals]) < 0.98


def test_prompts_that_all_ran_together_give_no_interval(bench):
    sweeps = json.loads(bench("--sweep", "concurrency=1,3", "--json")[1])["sweeps"]
    apart, together = (point["modes"]["default"] for point in sweeps)
    assert apart["interval"] and together["speedup"] and together["interval"] is None


def test_every_mode_is_reported_with_the_cost_of_rows(bench):
    status, out, _ = bench("--also", "lookup", "--also", "paper", "--json")
    report = json.loads(out)
    modes = report["sets"]["set $a_"]["modes"]
    assert status == 0 and list(modes) == ["plain", "lookup", "paper", "default"]
    assert modes["plain"]["speedup"] == modes["plain"]["tau"] == 1
    assert sum(modes["plain"]["step_shares"].values()) == pytest.approx(1)
    assert modes["paper"]["step_shares"]["draft"] > modes["lookup"]["step_shares"]["draft"] == 0
    assert list(report["pass_milliseconds"])[:2] == ["1", "2"]


def test_a_log_shows_how_far_a_long_run_has_come(bench, monkeypatch):
    assert "measured" not in bench("--limit", 1)[2]
    monkeypatch.setattr("blockdraft.cli.terminal._LOG_INTERVAL", 0)
    notes = bench("--sweep", "concurrency=3")[2]
    assert "measured 1 of 6 prompts" in notes and "measured 6 of 6 prompts" in notes


def test_a_native_output_that_differs_is_a_failure(bench, monkeypatch):
    monkeypatch.setattr(
        Tree, "child", lambda tree, node, token: node + 1 if node + 1 < len(tree) else None
    )
    status, _, notes = bench("--paper")
    assert status == 1 and "differ from plain" in notes


def test_sweeps_reach_the_tables_and_the_page_where_text_stays_text(bench, tmp_path):
    sweeps = ["temperature=0,0.7", "concurrency=2", "context=200", "thinking=on"]
    status, out, _ = bench(*(f"--sweep={x}" for x in sweeps), "--html", tmp_path / "report.html")
    assert status == 0 and "context 200" in out

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert MARKUP in texts and "script" not in dict(tags)
    assert [x["src"][:5] for _, x in tags if "src" in x] == ["data:"] * 7


@pytest.mark.parametrize("sweep", ["depth=1", "context=0", "thinking=maybe", "concurrency=9"])
def test_a_bad_sweep_is_named(bench, sweep):
    status, _, notes = bench("--sweep", sweep)
    assert status == 1 and sweep.partition("=")[0] in notes


def test_a_lengthened_prompt_keeps_its_question_last(model):
    prompt, other = (
        Conversation([{"role": "user", "content": text}]) for text in ("Why?", "Filler")
    )
    longer = lengthened(prompt, 300, [other], model.tokenizer).messages
    assert longer[0]["content"].endswith("\n\nWhy?")
    assert len(model.tokenizer.encode(longer)) == pytest.approx(300, abs=3)


def test_another_server_is_measured_in_the_same_run(bench, model):
    with server_thread(model, Proposer(), Limits(1 << 30, 0)) as port:
        status, out, _ = bench("--against", f"http://127.0.0.1:{port}/v1", "--json")
    server = json.loads(out)["mean"]["modes"]["server"]
    assert status == 0 and server["speedup"] > 0
    assert (server["different_outputs"], server["tau"]) == (0, None)


def test_a_server_is_left_no_default_to_fill_in(model):
    with server_thread(model, Proposer(), Limits(1 << 30, 0)) as port:
        endpoint = Endpoint(f"http://127.0.0.1:{port}", model.target.identity.name)
    sent = endpoint.arguments(model, build_request(model, "Hi", {"temperature": 0.7}))
    sent |= sent["extra_body"]
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "repeat_penalty": 1, "repetition_penalty": 1}
    assert sent.items() >= (neutral | {"skip_special_tokens": False}).items()
    assert sent["preserved_tokens"] == ["<|start|>", "<|end2|>", "<|mask|>"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    row = dict.fromkeys(["question", "problem", "prompt", "Question", "question_content"], "Asked")
    row |= {"Correct Answer": "w"} | {f"Incorrect Answer {n}": "xyz"[n - 1] for n in (1, 2, 3)}
    (tmp_path / "rows.jsonl").write_text(3 * (json.dumps(row) + "\n"))

    def load(repo, config, split):
        return [{"prompt": ["Asked", "Again"]} if "mt_bench" in repo else row] * 3

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "rows.jsonl"
    )


def test_each_of_the_papers_sets_has_a_name(hub):
    for suite in load_suites((), list(PAPER_SETS), 2):
        assert ["Asked" in prompt[0]["content"] for prompt in suite.prompts] == [True, True]


def test_mt_bench_has_both_turns(hub, bench):
    report = json.loads(bench("--set", "MT-Bench", "--limit", 1, "--json")[1])
    assert [x["prompt"] for x in report["answers"] if x["set"] == "MT-Bench"] == ["Asked", "Again"]
