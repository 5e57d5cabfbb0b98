import csv
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
from conftest import requires_program
from playwright.sync_api import sync_playwright

import steer
from steer.report.escaping import escape_control_characters, escape_token

INJECTION_PAYLOAD = "=1+1</script></title><img src=x onerror=alert(1)>$\\frac$\x1b]0;x\x07[red]"


@pytest.fixture(scope="module")
def adversarial_results(model):
    return {
        "lens": steer.contrast(
            model, f"{INJECTION_PAYLOAD} hot", f"{INJECTION_PAYLOAD} cold", by="position", track=["$"]
        ),
        "compare": steer.compare(
            model,
            [steer.Case(INJECTION_PAYLOAD, "</td>"), steer.Case("@x", "-1")],
            ["none", "bias"],
            max_tokens=6,
        ),
        "probe": steer.probe(
            model,
            [(f"{index}{label}", label) for index in range(3) for label in (INJECTION_PAYLOAD, "_b")],
            [INJECTION_PAYLOAD],
        ),
    }


def test_tokens_are_visible_and_escaped(model):
    escaped = [escape_token(piece) for piece in (" a", "\n", "\x1b[2J", "\u202e", "", "é", model.label(0xE2))]
    assert escaped == ["␣a", "\\n", "\\x1b[2J", "\\u202e", "∅", "é", "\\xe2"]
    assert escape_control_characters("a\tb\n\r\x9b👩\u200d🔧") == "a\tb\n\\r\\x9b👩\u200d🔧"


def test_terminal_output_escapes_control_characters(adversarial_results, cli):
    for result in adversarial_results.values():
        assert "\\x07[red]" in repr(result).replace("\n", "")
        assert not {"\x1b", "\x07"} & set(repr(result))
    assert cli("generate", "the", "--bias", "\x1b[2J=99", "-n", 5).stdout == " \\x1b[2J\n"


def test_csv_escapes_formulas_and_preserves_numbers(adversarial_results, tmp_path):
    adversarial_results["compare"].save(tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["prompt"][:5], row["target"]) for row in rows[1:3]] == [("'=1+1", "</td>"), ("'@x", "'-1")]
    assert float(rows[0]["fluency"]) == adversarial_results["compare"].rows[0]["fluency"] < 0


@pytest.mark.parametrize("kind", ["lens", "compare", "probe"])
def test_figures_are_saved_as_svg_and_png(adversarial_results, tmp_path, kind):
    adversarial_results[kind].save(tmp_path / "f.svg")
    svg_text = "".join(ElementTree.parse(tmp_path / "f.svg").getroot().itertext())
    assert {"lens": "positive pole", "compare": "told nothing", "probe": "$\\frac$"}[kind] in svg_text
    adversarial_results["compare"].save(tmp_path / "f.png")
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


def test_results_work_in_pandas_and_jupyter(adversarial_results):
    result = adversarial_results["lens"]
    assert (
        pandas.DataFrame(result.rows)
        .pivot(index="layer", columns="position", values="norm")
        .to_numpy()
        .tolist()
        == result["norm"].tolist()
    )
    assert type(result["values"]) is np.ndarray
    assert '<table class="heat">' in result._repr_html_() and "<html" not in result._repr_html_()
    assert json.loads(result.to_json())["rows"] == result.rows


@requires_program("chromium")
def test_html_reports_are_escaped_offline_and_show_tooltips(adversarial_results, model, tmp_path):
    small_result = steer.contrast(model, " the hot dog", " the cold dog", by="position")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(
            offline=True
        )
        events = []
        page.on("dialog", events.append)
        page.on("console", events.append)
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request)
        )
        for name, result in (adversarial_results | {"small": small_result}).items():
            result.save(path := tmp_path / f"{name}.html")
            page.goto(path.as_uri())
            assert page.locator("script, img[onerror]").count() == 0
            assert name == "small" or "<img src=x onerror=alert(1)>" in page.inner_text("body")
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert "llama-cpp-python" in page.inner_text("dl")
        assert events == []

        cells, tooltips = page.locator(".heat td"), page.locator(".tip:visible")
        assert tooltips.count() == 0
        for action, index in ((cells.nth(1).focus, -2), (cells.nth(2).hover, -1)):
            action()
            row = small_result.rows[index]
            for pole in ("positive", "negative"):
                assert (
                    f"{escape_token(row[pole][0]['token'])}:{int(row[pole][0]['visibility'] * 10) / 10}"
                    in tooltips.inner_text()
                )
