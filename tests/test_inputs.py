import csv
import io
import json
import sys

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steer

PAIRS = [("007", "NA"), (" two  spaces ", "a, b; c"), ("naïve 世界", 'say "hi"\nagain')]


def format_delimited(rows, separator=",", **options):
    csv.writer(buffer := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return buffer.getvalue()


def write_file(directory, name, content):
    (path := directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


HEADER = ("positive", "negative")
FORMAT_VARIANTS = {
    "bom.csv": "\ufeff" + format_delimited([HEADER, *PAIRS]),
    "crlf inside.csv": format_delimited([HEADER, *PAIRS], lineterminator="\n").replace("\n", "\r\n"),
    "semicolons.csv": format_delimited([HEADER, *PAIRS], ";"),
    "sep.csv": "sep=;\n" + format_delimited([HEADER, *PAIRS], ";", quoting=csv.QUOTE_ALL),
    "tabs.TSV": format_delimited([HEADER, *PAIRS], "\t"),
    "header.csv": format_delimited([(" Positive ", "NEGATIVE "), *PAIRS]),
    "extra.csv": format_delimited(
        [("id", "negative", "", "positive"), *((1, negative, "", positive) for positive, negative in PAIRS)]
    ),
    "empty rows.csv": format_delimited([(), HEADER, ("", ""), PAIRS[0], (), (" ",), *PAIRS[1:], ("", "")]),
    "title.csv": 'My "pairs, 2 of them\n,\n' + format_delimited([HEADER, *PAIRS]),
    "concatenated.csv": "".join("\ufeff" + format_delimited([HEADER, pair]) for pair in PAIRS),
    "reordered.csv": format_delimited(
        [
            ("id", *HEADER),
            (1, *PAIRS[0]),
            ("negative", "ID", "positive"),
            *((negative, 2, positive) for positive, negative in PAIRS[1:]),
        ]
    ),
    "trailing separators.csv": format_delimited([(*HEADER, "note"), *((*pair, "", "") for pair in PAIRS)]),
    "fenced.md": f"```csv\n{format_delimited([HEADER, *PAIRS])}```\n",
    "csv.json": format_delimited([HEADER, *PAIRS]),
    "json.csv": json.dumps(PAIRS),
    "header.json": json.dumps([HEADER, *PAIRS]),
    "reversed header.json": json.dumps([row[::-1] for row in (HEADER, *PAIRS)]),
    "header.jsonl": "\n".join(
        json.dumps([negative, None, positive]) for positive, negative in (("Positive", "Negative"), *PAIRS)
    ),
    "columns.json": json.dumps(dict(zip(HEADER, zip(*PAIRS, strict=True), strict=True))),
    "пары.json": json.dumps(
        [{"Positive ": positive, "negative": negative, "note": {}} for positive, negative in PAIRS]
    ),
    "wrapped.json": json.dumps(
        {"version": 1, "pairs": [dict(zip(HEADER, pair, strict=True)) for pair in PAIRS]}
    ),
    "lists.json": json.dumps(PAIRS),
    "lines.jsonl": "\ufeff"
    + "\r\n\r\n".join(json.dumps(dict(zip(HEADER, pair, strict=True))) for pair in PAIRS),
}


@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_every_format_variant_gives_the_same_pairs(tmp_path, name):
    assert steer.read_pairs(write_file(tmp_path, name, FORMAT_VARIANTS[name])) == PAIRS


def test_separator_padding_and_json_numbers(tmp_path):
    assert steer.read_pairs(write_file(tmp_path, "a.csv", 'positive, negative\na, b\nc, "d, e"\n')) == [
        ("a", "b"),
        ("c", "d, e"),
    ]
    assert steer.read_pairs(write_file(tmp_path, "b.csv", "positive, negative\na, b\nc,d\n")) == [
        ("a", " b"),
        ("c", "d"),
    ]
    assert steer.read_pairs(write_file(tmp_path, "c.json", '[{"positive": 1.50, "negative": 10}]')) == [
        ("1.50", "10")
    ]


CELL_STRATEGY = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\r\0"), min_size=1
).filter(str.strip)


@given(st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_round_trips_through_a_table(tmp_path, pairs, separator):
    assert (
        steer.read_pairs(write_file(tmp_path, "p.csv", format_delimited([HEADER, *pairs], separator)))
        == pairs
    )
    assert steer.read_pairs(write_file(tmp_path, "p.json", json.dumps(pairs))) == pairs


@given(
    st.binary(max_size=60),
    st.sampled_from([b"", b"positive,negative\n", b"[{"]),
    st.sampled_from(["p.csv", "p.json", "p"]),
)
def test_arbitrary_bytes_give_pairs_or_an_input_error(tmp_path, random_bytes, prefix, name):
    try:
        assert all(
            positive.strip() and negative.strip()
            for positive, negative in steer.read_pairs(write_file(tmp_path, name, prefix + random_bytes))
        )
    except steer.InputError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", "positive,negative\na,b\ncafé,c".encode("cp1252"), "row 3: this is not UTF-8"),
        ("a.csv", "positive,negative\na,b".encode("utf-16"), "row 1: this is not UTF-8"),
        ("a.csv", "positive,negative\na,b".encode("utf-16-le"), "UTF-16"),
        ("a.csv", "positive,negative\na,b\nc,\0", "row 3: this is UTF-16 or binary"),
        ("a.csv", 'positive,negative\n"a\nb",c\nyes, sir,no', "row 4: 3 cells under 2 columns"),
        ("a.csv", "positive,negative,\nyes, sir,no", "row 2: 3 cells under 2 columns"),
        ("a.csv", "title\npositive,negative\na,", "row 3: there is no value for negative"),
        ("a.csv", 'positive,negative\na,b\n"c,d\ne,f', "row 3: unexpected end of data"),
        ("a.csv", "positive,negative,Positive\na,b,c", "two positive columns"),
        ("a.csv", "good,bad\na,b", "no header row names the columns positive, negative"),
        ("a.csv", "positive,negative\n", "has no rows"),
        ("a.json", '[{"positive": true, "negative": "b"}]', "row 1: positive must be text"),
        ("a.json", '[{"positive": ["a", "b"], "negative": "b"}]', "row 1: positive must be text"),
        ("a.csv", "positive,negative\na,b\npositive,negative\nc,d", "row 3: .* repeated header or data"),
        ("a.csv", "positive,negative\na,b\nNegative,Positive\nd,c", "row 3: .* repeated header or data"),
        ("a.json", json.dumps([HEADER, ["a", "b"], HEADER]), "row 3: .* repeated header or data"),
        ("a.csv", "happy,sad\npositive,negative\ngood,bad", "row 2: the rows above this header"),
        ("a.csv", "positive,negative,note\na,b,\nyes, sir,no,", "row 3: 4 cells under 3 columns"),
        ("a.tsv", 'positive\tnegative\n"Hi\tb\nc\td\nsize 6"\tf', "row 2: .* closes in row 4"),
        ("a.tsv", 'positive\tnegative\na\t"Hi\nc\nd\tsize 6"', "row 2: .* closes in row 4"),
        ("a.csv", 'positive,negative\na,b\n"Hi,d\n\nsize 6",f', "row 3: .* closes in row 5"),
        ("a.json", '[{"positive": "a", "negative": "b", "positive": "c"}]', "key 'positive' twice.*'a'.*'c'"),
        ("a.json", '{"positive": ["a", "b"], "negative": ["c"]}', "columns differ in length"),
        (
            "a.json",
            '{"positive": {"0": "a"}, "negative": {"1": "b"}}',
            "row 1: there is no value for negative",
        ),
        ("a.json", '{"columns": ["id", "x"], "data": [["a", "b"]]}', "row 1: there is no value for positive"),
        ("a", '// Export\n{"positive": "a", "negative": "b"}', "not valid JSON.*line 1"),
        ("a.json", '{"train": [["a", "b"]], "test": [["c", "d"]]}', "row 1: there is no value for positive"),
        ("a.jsonl", '{"positive": "a", "negative": "b"}\n{"positive": ', "not valid JSON.*line 2"),
    ],
)
def test_invalid_file_error_names_the_cause_and_the_row(tmp_path, name, content, expected_message):
    with pytest.raises(steer.InputError, match=expected_message):
        steer.read_pairs(write_file(tmp_path, name, content))


@pytest.mark.parametrize("label", ["Food", "food.", "ｆｏｏｄ"])
def test_variant_spellings_of_a_label_are_ambiguous(tmp_path, label):
    with pytest.raises(steer.InputError, match=f"'food' and '{label}' differ only in letter case"):
        steer.read_labelled(write_file(tmp_path, "a.csv", f"text,label\nrice,food\ncat,pet\nsoup,{label}"))


def test_read_prompt_files_decodes_cvector_generator_escapes(tmp_path):
    positive, negative = (
        write_file(tmp_path, "p.txt", "a\\nb\\\\n \r\n\r\n\\x41\\q\\t\n"),
        write_file(tmp_path, "n.txt", "\ufeffc\nd"),
    )
    assert steer.read_prompt_files(positive, negative) == [("a\nb\\n ", "c"), ("A\\q\t", "d")]
    with pytest.raises(steer.InputError, match="has 2 prompts.* has 1"):
        steer.read_prompt_files(positive, write_file(tmp_path, "n.txt", "c"))


def test_read_cases_axes_and_texts(tmp_path):
    expected = [steer.Case("a b", "1", "x", "f", ("p q", "r")), steer.Case("c", "None")]
    assert (
        steer.read_cases(
            write_file(
                tmp_path, "c.csv", "Cases\nPrompt;Target;Default;Fact;Related\na b;1;x;f;p q, r\nc;None\n"
            )
        )
        == expected
    )
    json_cases = [{"prompt": "a", "target": "b", "related": ["New York"], "default": None}]
    assert steer.read_cases(write_file(tmp_path, "c.json", json.dumps(json_cases))) == [
        steer.Case("a", "b", related=("New York",))
    ]
    axes = {"heat": (["hot soup", "fire", "sun"], ["ice", "cold tea"])}
    assert (
        steer.read_axes(
            write_file(
                tmp_path,
                "a.tsv",
                "Axis\tPositive\tNegative\nheat\thot soup, fire\tice\nheat \tsun\tcold tea\n",
            )
        )
        == axes
    )
    for name, content in (
        ("b.txt", "\ufeffa, b\r\n\r\nc\r\n"),
        ("b.csv", 'Text,id\n"a, b",1\nc,2'),
        ("b.json", '["a, b", "c"]'),
    ):
        assert steer.read_texts(write_file(tmp_path, name, content)) == ["a, b", "c"]


@pytest.fixture
def pipe_stdin(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize(
    ("positive", "negative"),
    [("a\n\nb\n", "x\n\ny\n\n\n"), ("\na\n\nb", "x\ny\n"), ("a\nb\n\n", "x\n\ufeffy")],
)
def test_unambiguous_blank_lines_are_skipped(tmp_path, positive, negative):
    paths = write_file(tmp_path, "p", positive), write_file(tmp_path, "n", negative)
    assert steer.read_prompt_files(*paths) == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize("negative", ["x\ny\n\nz", "x\ny\n \nz\n\n"])
def test_blank_lines_at_different_rows_are_ambiguous(tmp_path, negative):
    paths = write_file(tmp_path, "p", "a\n\nc\nd"), write_file(tmp_path, "n", negative)
    with pytest.raises(steer.InputError, match="p, row 2 and .*n, row 3 are blank"):
        steer.read_prompt_files(*paths)


def test_data_that_equals_the_header_is_kept(tmp_path):
    assert steer.read_texts(write_file(tmp_path, "a.csv", 'text\nText\n"text"')) == ["Text", "text"]
    assert steer.read_texts(write_file(tmp_path, "a.json", '["text", "a"]')) == ["text", "a"]
    for name, content in {
        "quoted.csv": 'positive,negative\na,b\n"positive","negative"',
        "indexed.csv": ",positive,negative\n0,a,b\n1,positive,negative",
        "headerless.json": json.dumps([["a", "b"], HEADER]),
    }.items():
        assert steer.read_pairs(write_file(tmp_path, name, content)) == [("a", "b"), HEADER]


def test_a_repeated_header_that_cannot_be_data_is_dropped(tmp_path):
    path = write_file(tmp_path, "a.csv", "text,label\nrice,food\nlabel,text\npet,cat")
    assert steer.read_labelled(path) == [("rice", "food"), ("cat", "pet")]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "text", ["a\nb", "Hi, Al\nsize 6", "Dear Al,\n\nyes, ok", "if x:\n\treturn", 'a "b"\n6"']
)
def test_multi_line_cells_from_a_spreadsheet(tmp_path, separator, text):
    pairs = [(text, "b"), ("a", text), (text, text)]
    rows = [(*HEADER, "note"), *((*pair, "n") for pair in pairs)]
    assert steer.read_pairs(write_file(tmp_path, "a", format_delimited(rows, separator))) == pairs


def test_a_quoted_header_permits_any_multi_line_cell(tmp_path):
    path = write_file(tmp_path, "a.tsv", '"positive"\t"negative"\n"a\tb\n6"\tc')
    assert steer.read_pairs(path) == [("a\tb\n6", "c")]


def test_a_single_column_tsv(tmp_path):
    assert steer.read_texts(write_file(tmp_path, "a.tsv", 'text\na, b\n"c\nd"')) == ["a, b", "c\nd"]
    with pytest.raises(steer.InputError, match="row 2: .* closes in row 4"):
        steer.read_texts(write_file(tmp_path, "a.tsv", 'text\n"Hi\nb\nsize 6"'))


def test_a_markdown_rule_is_not_a_pair(tmp_path):
    path = write_file(tmp_path, "a.md", "|positive|negative|\n|---|:-:|\n|a|b|")
    assert steer.read_pairs(path) == [("a", "b")]


@pytest.mark.parametrize("orient", ["csv", "columns", "index", "records", "split", "table", "values"])
def test_pandas_exports(pipe_stdin, orient):
    frame = pandas.DataFrame(PAIRS, columns=HEADER, index=[10, 2, 7])
    texts = frame[["positive"]].rename(columns={"positive": "text"})
    for table, read_rows, expected in (
        (frame, steer.read_pairs, PAIRS),
        (texts, steer.read_texts, [positive for positive, _ in PAIRS]),
    ):
        pipe_stdin(table.to_csv() if orient == "csv" else table.to_json(orient=orient))
        assert read_rows("-") == expected


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,c\n',
        "Export\n\nText\tid\na, b\t1\nc\t2\n",
        'id, text\n1, "a, b"\n2, c\n',
        '["a, b", "c"]',
        '```json\n["a, b", "c"]\n```\n',
        '[["id", "text"], [1, "a, b"], [2, "c"]]',
        '{"text": "a, b"}\n{"text": "c"}\n',
    ],
)
def test_a_table_of_texts_needs_no_suffix(tmp_path, pipe_stdin, content):
    pipe_stdin(content)
    for path in ("-", write_file(tmp_path, "a.txt", content), write_file(tmp_path, "a.dat", content)):
        assert steer.read_texts(path) == ["a, b", "c"]


@pytest.mark.parametrize(
    "lines",
    [
        ["[INST] Hi", "b"],
        ["[1] Title", "b"],
        ["Images, text, and video", "b"],
        ["a", "text", '"c'],
        ["a, b", "c, d"],
    ],
)
def test_lines_that_resemble_a_table_are_read_as_lines(pipe_stdin, lines):
    pipe_stdin("\n".join(lines))
    assert steer.read_texts("-") == lines


def test_a_first_line_that_is_only_the_column_name(tmp_path, pipe_stdin):
    pipe_stdin('text\n"a, b"\n')
    assert steer.read_texts("-") == ["a, b"]
    assert steer.read_texts(write_file(tmp_path, "a.txt", "Text\nb")) == ["Text", "b"]
    with pytest.raises(steer.InputError, match="either a header or a text"):
        steer.read_texts(write_file(tmp_path, "a.txt", "text\nb"))
    pipe_stdin("Title\n\ntext\nb")
    with pytest.raises(steer.InputError, match="either a header under a title or a text"):
        steer.read_texts("-")


def test_piped_table_without_the_column_is_rejected(pipe_stdin):
    pipe_stdin("id,sentence\n1,Hello there\n")
    with pytest.raises(steer.InputError, match="no header row names the columns text"):
        steer.read_texts("-")


def test_stdin_that_is_closed_or_already_read(monkeypatch, pipe_stdin):
    pipe_stdin("a\n")
    with pytest.raises(steer.InputError, match="already read"):
        steer.read_prompt_files("-", "-")
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(steer.InputError, match="standard input is closed"):
        steer.read_pairs("-")


def test_tilde_expands_to_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_file(tmp_path, "a.txt", "a")
    assert steer.read_texts("~/a.txt") == ["a"]
    with pytest.raises(steer.InputError, match="no such file"):
        steer.read_texts("~a.txt")
