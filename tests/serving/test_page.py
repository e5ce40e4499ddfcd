import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import server_thread

from blockdraft.engine.request import Job
from blockdraft.serving.limits import Limits

MARKUP = "<img src=x onerror=\"document.title='run'\"> " * 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_shows_output_as_text_and_compares_it_with_plain_decoding(model, monkeypatch):
    script, choose = [*model.tokenizer.encode_text(MARKUP), *model.eos_tokens], Job.choose

    def recite(job, output, row):
        return choose(job, output._replace(choose=lambda _: script[len(job.output)]), row)

    monkeypatch.setattr(Job, "choose", recite)
    with (
        server_thread(model, model.proposer("lookup"), Limits(1 << 30)) as port,
        sync_playwright() as play,
    ):
        page = play.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=60_000)
        page.goto(f"http://127.0.0.1:{port}/")
        page.click("#generate")
        page.click("#compare")
        expect(page.locator("#verdict")).to_contain_text("The texts are equal.")
        for section in ("#drafted", "#plain"):
            assert page.text_content(f"{section} .answer") == MARKUP
            assert "tokens/s" in page.text_content(f"{section} output")
        assert (
            page.locator("#drafted .lookup").count()
            > 0
            == page.locator("#plain .lookup, img").count()
        )
        assert page.title() == "blockdraft"
