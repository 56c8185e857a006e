"""The page of `status --html` in Chromium or Chrome, if one is on the PATH."""

import shutil

import pytest

from shardtrain.commands.status.page import write_page
from shardtrain.commands.status.runs import Run
from shardtrain.training.reporting.job_record import FINISHED
from tests.support.run_folders import MARKUP, log_rows, write_run, write_validation

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs chromium or google-chrome")

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 360, "height": 740}
PROMPT = f"a <b>bold</b> cat</h3></script><script>alert(2)</script> &amp; {MARKUP[:-4]}"
BROKEN_WORDS = """() => {
  const nodes = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), broken = [];
  while (nodes.nextNode())
    for (const word of nodes.currentNode.data.matchAll(/\\w+/g)) {
      range.setStart(nodes.currentNode, word.index);
      range.setEnd(nodes.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  return broken;
}"""
UNREADABLE_LABELS = """(charts) => charts.flatMap((chart) => {
  const card = chart.getBoundingClientRect(), labels = [...chart.querySelectorAll("text")];
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isBad = (box) => box.height < 11 || box.left < card.left || box.right > card.right;
  return labels.filter((_, n) => isBad(boxes[n]) || boxes.some((box) => meet(box, boxes[n]))).map((l) => l.textContent);
})"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, tmp_path):
    """Write the page of some runs, and open it with no network and a clock that the test can wind on."""
    context, complaints = browser.new_context(offline=True), []
    context.clock.install()

    def open_page(runs, size):
        write_page([Run.read(run) for run in runs], tmp_path / "page.html")
        page = context.new_page()
        page.set_viewport_size(size)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    context.close()
    assert not complaints


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_page_fits_is_legible_and_plays_its_clips(visit, tmp_path, size):
    settings = {"pretrained_model_name_or_path": "/scratch/shared/models/stabilityai/stable_diffusion_xl_base"}
    pictures = write_run(tmp_path / "sdxl_controlnet_cosine_warmup", 2000, settings=settings)
    clips = write_run(tmp_path / "wan #1: 50% <b>é?")
    log_rows(clips, [{"step": step, "peak_memory_bytes": 9.3e8 + step, "lr": step * 1e-7} for step in (1, 9)])
    for step in (0, 4, 8):
        write_validation(pictures, step, [PROMPT], kid=1 / (step + 1), is_best=step == 4)
        write_validation(clips, step, [PROMPT], suffix=".mp4")
    page = visit([pictures, clips], size)
    assert page.locator(".prompt").all_inner_texts() == [PROMPT]
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.locator("figure").count() == 8
    assert page.locator("figure").evaluate_all(UNREADABLE_LABELS) == []

    page.get_by_role("link", name="Samples").click()
    page.locator("video").first.scroll_into_view_if_needed()
    # Expressions would be evaluated as text, which the page's policy forbids.
    page.wait_for_function("() => document.querySelector('video').currentTime > 0")
    page.wait_for_function("() => document.querySelector('img[alt=Sample]').naturalWidth === 32")
    assert page.locator("#missing").is_hidden()
    assert page.locator("video:visible").count() == 6
    page.get_by_label("Every seed").uncheck()
    assert page.locator("video:visible").count() == 3
    page.get_by_role("link", name="Open the clip").first.click()
    page.wait_for_url((clips / "validation/step-8/prompt-0-image-0.mp4").as_uri())


def test_an_open_page_follows_the_file_and_keeps_its_place_until_the_run_ends(visit, tmp_path):
    run = write_run(tmp_path / "run")
    for step in range(0, 10, 2):
        write_validation(run, step)
    page = visit([run], PHONE)
    page.get_by_label("Large").check()
    page.locator(".scroll").scroll_into_view_if_needed()
    page.locator(".scroll").evaluate("(row) => row.scrollTo(200, 0)")
    top = page.locator(".scroll").bounding_box()["y"]
    (run / ".job.json").write_text(f'{{"state": "{FINISHED}", "total_steps": 20}}')
    write_page([Run.read(run)], tmp_path / "page.html")
    with page.expect_event("load"):
        page.clock.fast_forward("01:10")
    assert page.locator("dd").first.inner_text() == "finished"
    assert page.get_by_label("Large").is_checked()
    playwright.expect(page.locator(".scroll")).to_have_js_property("scrollLeft", 200)
    assert page.locator(".scroll").bounding_box()["y"] == pytest.approx(top, abs=2)
    page.evaluate("window.isSamePage = true")
    page.clock.fast_forward("10:00")
    assert page.locator("time").inner_text().endswith(" min ago")
    assert page.evaluate("window.isSamePage")


def test_a_page_that_has_lost_its_samples_says_so(visit, tmp_path):
    folder = write_validation(run := write_run(tmp_path / "run"), 4)
    (folder / "prompt-0-image-0.png").unlink()
    page = visit([run], LAPTOP)
    page.get_by_role("link", name="Samples").click()
    playwright.expect(page.locator("#missing")).to_be_visible()
