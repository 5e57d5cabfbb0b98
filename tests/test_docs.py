"""The manual's examples print what it shows, and its reference pages agree with the code.

After an intended change to a command or its output, run scripts/update-docs.
"""

import inspect
import operator
import re

import manual
import pytest
from manual import PAGES, ROOT
from update_docs import select_lines, update_page

import steer

EXAMPLES = {page: manual.parse_examples(page.read_text(encoding="utf-8")) for page in PAGES}
OUTPUT = "Title\n layer  norm  rank\n────\n  4  12.9  1,581 soup\n  8  0.03  2e-05 signal\n"


@pytest.mark.real
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=lambda page: page.name)
def test_examples_print_the_documented_output(page, monkeypatch, persistent_cache_directory):
    monkeypatch.setenv("STEER_CACHE", persistent_cache_directory)
    failures = [
        "\n".join([example.code, "Missing lines:", *missing, "Actual output:", output])
        for example, output in zip(EXAMPLES[page], manual.run_examples(EXAMPLES[page]), strict=True)
        if (missing := manual.find_missing_lines(example.expected, output))
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_the_readme_demo_output_is_compared():
    assert any(
        example.code == "steer demo\n" and example.expected for example in EXAMPLES[ROOT / "README.md"]
    )


def test_an_excerpt_matches_within_the_tolerance():
    assert manual.find_missing_lines("──\n4 13.1 1,590 soup\n\n8 0.04 3e-05 signal", OUTPUT) == []


@pytest.mark.parametrize(
    "excerpt",
    [
        "4 13.3 1,581 soup",
        "4 -12.9 1,581 soup",
        "4 12.9 1,700 soup",
        "5 12.9 1,581 soup",
        "4 12.9 1,581 signal",
        "4 12.9 1,581",
        "8 0.05 2e-05 signal",
        "8 0.03 2e-04 signal",
        "layer norm rank\nTitle",
        "Title\nTitle",
    ],
)
def test_altered_output_does_not_match(excerpt):
    assert manual.find_missing_lines(excerpt, OUTPUT) == excerpt.splitlines()[-1:]


def test_an_updated_block_stays_an_excerpt():
    assert select_lines("Title\n\n8 12.9 1,581 soup\n", OUTPUT) == "Title\n\n  8  0.03  2e-05 signal\n"


def test_updating_a_page_replaces_only_its_outdated_output(tmp_path):
    template = (
        "```sh\nX=2\n```\n```sh\necho a; echo b $X\n```\nProse\n```text\nb {}\n```\n"
        "```python\nprint('c 30')\n```\n```text\nc {}\n```\n"
        "```sh\necho d\n```\n## Section\n```text\nnot output\n```\n"
    )
    (page := tmp_path / "page.md").write_text(template.format(100, 1))
    update_page(page, print_only=False)
    assert page.read_text() == template.format(2, 30)


def test_a_failing_example_is_reported():
    with pytest.raises(AssertionError, match="cause"):
        manual.run_examples([manual.Example("sh", "echo cause; false\necho next\n")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_the_api_page_has_every_name_with_its_real_parameters():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    errors = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    assert [name for name in steer.__all__ if not re.search(rf"[`.]{name}\b", page + errors)] == []
    for name, listed in re.findall(r"`([\w.]+)\(([\w, ]*)\)`", page):
        if name.partition(".")[0] in steer.__all__:
            real = inspect.signature(operator.attrgetter(name)(steer)).parameters
            assert re.findall(r"\w+", listed) == [p for p in real if p not in ("self", "loader")], name


def test_the_command_page_is_the_real_help():
    assert manual.COMMAND_PAGE.read_text(encoding="utf-8") == manual.render_command_page()
