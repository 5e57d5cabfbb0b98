"""Every result kind keeps its output. After an intended change, run `python tests/snapshots.py`."""

import json
import re

import pytest
import snapshots

TOLERANCE = 5e-3  # relative and absolute; covers other CPUs and batch shapes
DECIMAL = re.compile(r"(-?\d+\.\d+|-?\de-\d\d|\d+(?=%))")


def assert_same_line(actual, expected):
    """The text is equal, and each decimal number is within the tolerance or one unit of its last digit."""
    actual_parts, expected_parts = DECIMAL.split(actual), DECIMAL.split(expected)
    assert actual_parts[::2] == expected_parts[::2], (actual, expected)
    for number, expected_number in zip(actual_parts[1::2], expected_parts[1::2], strict=True):
        last_digit = 0 if "e" in expected_number else 10 ** -len(expected_number.partition(".")[2])
        expected_value = pytest.approx(float(expected_number), rel=TOLERANCE, abs=TOLERANCE + last_digit)
        assert float(number) == expected_value, (actual, expected)


def assert_same_json(actual, expected, path):
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same_json(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_same_json(actual[index], item, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", snapshots.COMMAND_LINES)
def test_output_matches_snapshot(name, model, tmp_path, monkeypatch):
    expected = json.loads((snapshots.DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))
    monkeypatch.chdir(tmp_path)
    snapshots.write_inputs(model)
    actual = snapshots.record_snapshot(name)
    assert_same_json(actual["json"], expected["json"], name)
    assert actual["csv_header"] == expected["csv_header"]
    for output in ("terminal", "detailed_tables"):
        for line, expected_line in zip(actual[output], expected[output], strict=True):
            assert_same_line(line, expected_line)
