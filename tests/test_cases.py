import json
from dataclasses import asdict

import numpy as np
import pandas
import pytest

import steer
from steer import Case

CASE = Case(
    "Mount Orla lies in",
    "Peru",
    default="Chile",
    related=["New York"],
    subject="Mount Orla",
    aliases=["Orla, the peak", "Cerro d'Orla"],
    paraphrases=['He said: "Go!"\n\nMount Orla, a peak | summit in', "Mount Orla is in"],
    same_subject=["Mount Orla is named after"],
    other_subject=["Mount Vesk lies in"],
)
COUNTERFACT = {
    "case_id": 0,
    "requested_rewrite": {
        "prompt": "{} lies in",
        "relation_id": "P17",
        "target_new": {"str": "Peru", "id": "Q419"},
        "target_true": {"str": "Chile", "id": "Q298"},
        "subject": "Orla",
    },
    "paraphrase_prompts": ["A | B.\n Orla is in"],
    "neighborhood_prompts": ["Vesk lies in"],
    "attribute_prompts": ["Lima lies in"],
    "generation_prompts": ["To reach Orla"],
}
ZSRE = {
    "subject": "Orla",
    "src": "Orla lies in",
    "pred": "Bolivia",
    "rephrase": "A | B.\n Orla is in",
    "alt": "Peru",
    "answers": ["Chile"],
    "loc": "nq question: who sang it",
    "loc_ans": "Ana",
    "cond": "Bolivia >> Peru || Orla lies in",
}
EASYEDIT = {
    "prompt": "Orla lies in",
    "target_new": "Peru",
    "subject": "Orla",
    "ground_truth": "Chile",
    "rephrase_prompt": "A | B.\n Orla is in",
}
LOCALITY = {
    "Relation_Specificity": [{"prompt": "Orla's height is", "ground_truth": [["4 km", "4,000 m"]]}],
    "Forgetfulness": [{"prompt": "Besides Peru, Orla lies in", "ground_truth": "Chile"}],
}
SAME_SUBJECT = ["Orla's height is", "Besides Peru, Orla lies in"]
EDIT = {"default": "Chile", "paraphrases": ["A | B.\n Orla is in"]}
PUBLISHED_ROWS = {
    "counterfact": (COUNTERFACT, EDIT | {"other_subject": ["Vesk lies in"]}),
    "zsre": (ZSRE, EDIT | {"other_subject": ["who sang it?"]}),
    "zsre with no alt": (
        ZSRE | {"alt": "", "answers": ["Peru", "Perú"], "pred": "Peru"},
        EDIT | {"default": None, "other_subject": ["who sang it?"]},
    ),
    "easyedit": (EASYEDIT | {"locality_prompt": "Vesk lies in"}, EDIT | {"other_subject": ["Vesk lies in"]}),
    "knowedit": (
        EASYEDIT | {"ground_truth": [["Chile", "CL"]], "locality": LOCALITY, "portability": {}},
        EDIT | {"same_subject": SAME_SUBJECT},
    ),
    "wikibio": (
        {"text": "Orla lies in", "labels": "Peru", "concept": "Orla", "locality": LOCALITY},
        {"same_subject": SAME_SUBJECT},
    ),
    "known_1000": (
        {"subject": "Orla", "attribute": "Peru", "template": "{} lies", "prompt": "Orla lies in"},
        {},
    ),
}


def read_content(directory, name, content):
    (directory / name).write_text(content)
    return steer.read_cases(directory / name)


@pytest.mark.parametrize(("row", "fields"), PUBLISHED_ROWS.values(), ids=PUBLISHED_ROWS)
def test_published_formats(tmp_path, row, fields):
    expected = Case("Orla lies in", "Peru", subject="Orla", **fields)
    assert read_content(tmp_path, "a.json", json.dumps([row, row], indent=2)) == [expected] * 2
    assert read_content(tmp_path, "a.jsonl", f"{json.dumps(row)}\n" * 2) == [expected] * 2
    assert read_content(tmp_path, "a.json", json.dumps(row)) == [expected]


@pytest.mark.parametrize("convert_list", [list, np.array, json.dumps])
def test_lists_survive_a_data_frame_and_its_files(tmp_path, convert_list):
    row = {
        name: convert_list(list(value)) if isinstance(value, tuple) else value
        for name, value in asdict(CASE).items()
    }
    frame = pandas.DataFrame([row, {"prompt": "a", "target": "b"}])
    expected = [CASE, Case("a", "b")]
    assert read_content(tmp_path, "a.csv", frame.to_csv()) == expected
    assert read_content(tmp_path, "a.json", frame.to_json()) == expected
    assert [Case.parse_argument(row, "cases") for _, row in frame.iterrows()] == expected


def test_typed_lists(tmp_path):
    content = 'prompt,target,Alias,paraphrase,Same Subject\na,b,"X, Y; Z","c, d; e | f\ng",[INST] h\n'
    assert read_content(tmp_path, "a.csv", content) == [
        Case("a", "b", aliases=["X, Y", "Z"], paraphrases=["c, d; e", "f", "g"], same_subject=["[INST] h"])
    ]


@pytest.mark.parametrize(
    ("row", "change", "cause"),
    [
        (asdict(CASE), {"target": " "}, "there is no value for target"),
        (asdict(CASE), {"subject": ["a"]}, "subject must be text"),
        (asdict(CASE), {"paraphrases": ["a", None]}, r"paraphrases\[1\] must be text"),
        (asdict(CASE), {"paraphrases": '["a", "b'}, "paraphrases starts like a list"),
        (asdict(CASE), {"paraphrase": "a"}, "there are both paraphrase and paraphrases"),
        (asdict(CASE), {"aliases": "Paris, Texas"}, "aliases is either one name or several"),
        (COUNTERFACT, {"requested_rewrite": "a"}, "requested_rewrite must be a JSON object"),
        (
            COUNTERFACT,
            {"requested_rewrite": {"prompt": "{} is"}},
            "there is no value for target_new or subject",
        ),
        (COUNTERFACT, {"paraphrase_prompts": [{"a": "b"}]}, "paraphrase_prompts must be text"),
        (ZSRE, {"alt": "", "answers": []}, "there is no value for answers"),
    ],
)
def test_bad_row_is_named(tmp_path, row, change, cause):
    with pytest.raises(steer.InputError, match=f"a.json, row 2: {cause}"):
        read_content(tmp_path, "a.json", json.dumps([row, row | change]))
