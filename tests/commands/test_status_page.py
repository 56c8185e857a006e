"""What the page of `status --html` holds. test_status_browser.py shows how it behaves."""

import json
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardtrain.checkpoint.best import Score
from shardtrain.commands.status.chart import line, step_axis, value_axis
from shardtrain.commands.status.page import write_page
from shardtrain.commands.status.runs import Run
from shardtrain.training.evaluation.record import CaseFiles, Record
from tests.support.run_folders import MARKUP, log_rows, write_run, write_validation
from tests.support.runs import train


@pytest.fixture
def page_of(tmp_path):
    def make(*runs):
        write_page([Run.read(run) for run in runs], tmp_path / "page.html")
        return BeautifulSoup((tmp_path / "page.html").read_text(), "html.parser")

    return make


def texts(element, selector):
    return [" ".join(each.text.split()) for each in element.select(selector)]


def chart(page, metric):
    return page.select_one(f'[data-metric="{metric}"]')


def test_a_long_run_makes_a_small_page_on_which_text_stays_text(page_of, tmp_path):
    settings = {"run_name": MARKUP, "learning_rate": 0.5, "hub_token": "hf_secret", MARKUP: [MARKUP]}
    long, short = write_run(tmp_path / MARKUP, 20_000, settings=settings), write_run(tmp_path / "short")
    for step in range(1000, 20_001, 1000):
        write_validation(long, step, [MARKUP])
    log_rows(long, [{"step": 1, MARKUP: 1}])
    page, shown = page_of(long, short), MARKUP.replace("\x1b", "\\x1b")
    assert not any(text in str(page) for text in ("\x1b", "hf_secret"))
    assert len(str(page)) < 100_000
    assert not page.select("[onerror]")
    assert texts(page, ".prompt") == [shown]
    assert "12 of 20 steps are shown" in page.text
    assert all((tmp_path / unquote(image["src"])).is_file() for image in page.select("img"))
    assert [len(curve["points"].split()) for curve in chart(page, "loss").select(".curve")] == [400, 10]
    assert texts(page, ".settings tbody th") == [shown, "learning_rate", "run_name"]


def test_scores_have_their_direction_their_error_and_the_best_checkpoint(page_of, tmp_path):
    run = write_run(tmp_path / "run")
    for step, kid in {0: 0.8, 4: 0.2, 8: 0.4}.items():
        write_validation(run, step, kid=kid, is_best=step == 4)
    page = page_of(run)
    assert texts(page, "#scores figcaption") == ["kid lower is better"]
    kid = chart(page, "validation_kid")
    assert texts(kid, ".dot") == ["0.8 ± 0.01 at update 0", "0.2 ± 0.01 at update 4", "0.4 ± 0.01 at update 8"]
    assert texts(kid, ".ring") == ["0.2 ± 0.01 at update 4"]
    assert len(kid.polygon["points"].split()) == 6
    assert (kid.select_one(".ring")["cx"], kid.select_one(".ring")["cy"]) == (
        kid.find("text", string="4")["x"],
        kid.find("text", string="0.2")["y"],
    )
    assert texts(chart(page, "validation_loss"), ".dot")[0] == "0.4 at update 0"
    assert texts(page, "#loss-by-noise-level h3") == ["Held out, at 20% noise"]
    assert {badge.parent.img["src"].split("/")[2] for badge in page.select(".badge")} == {"step-4"}


@pytest.mark.full
def test_all_that_a_real_validation_leaves_is_shown(page_of, job, data, tmp_path):
    settings = {"validation_prompt": "a <b>cat</b>", "validation_image": data / "edges/0.png", "validation_samples": 2}
    settings |= {"num_validation_images": 2, "validation_inference_steps": 2, "validate_at_start": True}
    train(job | settings | {"validation_metrics": "jpeg_size", "keep_best": "denoising_loss"}, 1)
    page = page_of(job["output_dir"])
    assert texts(page, "#scores figcaption") == ["jpeg_size higher is better"]
    assert [len(figure.select(".dot")) for figure in page.select("#loss-by-noise-level figure")] == [2] * 4
    assert len(chart(page, "validation_denoising_loss").select(".ring")) == 1
    assert texts(page, ".prompt, .samples th") == ["a <b>cat</b>", "Condition", "Update 3", "Update 0"]
    assert [Image.open(tmp_path / image["src"]).size for image in page.select("img")] == [(16, 16)] * 6


def test_runs_share_a_prompt_wherever_it_stands_in_their_lists(page_of, tmp_path):
    write_validation(first := write_run(tmp_path / "a"), 4, ["cat", "dog", "dog"], seeds=1)
    write_validation(second := write_run(tmp_path / "b"), 8, ["dog"], seeds=1)
    write_validation(second, 12, ["of an update that was undone"])
    page = page_of(first, second)
    assert texts(page, ".prompt") == ["cat", "dog", "dog"]
    assert [image["src"] for image in page.select("#samples article")[1].select("img")] == [
        "a/validation/step-4/prompt-1-condition-0.png",
        "a/validation/step-4/prompt-1-image-0.png",
        "b/validation/step-8/prompt-0-condition-0.png",
        "b/validation/step-8/prompt-0-image-0.png",
    ]


def test_a_record_shows_its_matches_and_nothing_outside_its_folder(page_of, tmp_path):
    folder = write_validation(run := write_run(tmp_path / "run"), 4)
    case = CaseFiles("cat", ["../a.png"], ["own.png", "/b.png"], {"similarity": ["near.png"], "other": [".."]})
    replace(Record.read(folder), cases=[case]).write(folder)
    assert [Path(image["src"]).name for image in page_of(run).select("img")] == ["own.png", "near.png"]


def test_samples_of_earlier_releases_have_their_prompts_and_their_sheet(page_of, tmp_path):
    run = write_run(tmp_path / "run", settings={"validation_prompt": [f"prompt {n}" for n in range(210)]})
    (folder := run / "validation/step-10").mkdir(parents=True)
    for name in ("contact-sheet", *(f"prompt-{number}-image-0" for number in range(210))):
        Image.new("1", (8, 8)).save(folder / f"{name}.png")
    page = page_of(run)
    assert texts(page, ".prompt") == [f"prompt {n}" for n in range(200)]
    assert page.select("img")[11]["src"] == "run/validation/step-10/prompt-11-image-0.png"
    assert "200 of 210 prompts are shown" in page.text
    assert page.select('a[href="run/validation/step-10/contact-sheet.png"]')


@pytest.mark.parametrize(
    ("metric", "values", "labels", "unit"),
    [
        ("peak_memory_bytes", [9.3e8, 9.5e8], "885 890 895 900 905 910", "MiB"),
        ("lr", [0, 3e-5], "0 1 2 3", "\N{MULTIPLICATION SIGN} 10⁻⁵"),
        ("model_flops_utilization", [0.305, 0.335], "30 31 32 33 34", "%"),
        ("grad_norm", [0.2, 0.3, 800], "0.1 1 10 100 1,000", "log scale"),
    ],
)
def test_axes_read_as_a_person_would_write_them(metric, values, labels, unit):
    axis = value_axis(metric, [list(enumerate(map(Score, values)))])
    assert (" ".join(axis.ticks.values()), axis.unit) == (labels, unit)


@given(st.lists(st.floats(-1e99, 1e99), min_size=1, max_size=50), st.integers(50, 10**8))
def test_any_curve_lies_within_axes_whose_labels_differ(values, last_step):
    curve = list(enumerate(map(Score, values)))
    x, y = step_axis(last_step), value_axis("loss", [curve])
    for labels in (list(x.ticks.values()), list(y.ticks.values())):
        assert 2 <= len(set(labels)) == len(labels) <= 7
        assert not any("e" in label or len(label) > 9 for label in labels)
    assert all(
        0 <= place <= 100 for place in map(json.loads, re.split("[ ,]", line(curve, x, y, is_noisy=True).points))
    )
