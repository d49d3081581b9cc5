"The field's usual layouts, and sources larger than memory."

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ncm_lib.core.settings import NcmError
from ncm_lib.core.text.datasets import read_pairs, sampled, understood
from ncm_lib.core.text.layouts import Pair
from ncm_lib.human.choices.transcripts import read_transcripts
from ncm_lib.human.cortex.recordings import read_words
from ncm_lib.run.cli import main

Q, A = "Name a gas.", "Neon is one."
CHAT = [{"role": "user", "content": Q}, {"role": "assistant", "content": A}]
MORE = [{"role": "user", "content": "And?"}, {"role": "assistant", "content": [{"type": "text", "text": "Argon."}]}]
CHOICE = (f"{Q}\nA. tin\nB. neon\nC. oak", "neon")
OPTIONS = ["tin", "neon", "oak"]
LAYOUTS = {
    "alpaca": ({"instruction": "Shout.", "input": "hi", "output": "HI"}, [("Shout.\n\nhi", "HI")]),
    "dolly": ({"instruction": Q, "context": "", "response": A, "category": "open"}, [(Q, A, "open")]),
    "messages": ({"messages": [{"role": "system", "content": "Be brief."}, *CHAT]}, [(Q, A)]),
    "long chat": ({"messages": CHAT + MORE}, [(Q, A), (f"User: {Q}\n\nAssistant: {A}\n\nUser: And?", "Argon.")]),
    "sharegpt": ({"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]}, [(Q, A)]),
    "preference": ({"prompt": Q, "chosen": A, "rejected": "Tin."}, [(Q, A)]),
    "preferred chat": ({"prompt": Q, "chosen": CHAT, "rejected": CHAT[:1]}, [(Q, A)]),
    "preferred reply": ({"prompt": CHAT[:1], "chosen": CHAT[1:]}, [(Q, A)]),
    "transcript": ({"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}", "rejected": "x"}, [(Q, A)]),
    "flat squad": ({"context": "Air.", "question": Q, "answers": {"text": ["neon", "Ne"]}}, [(f"Air.\n\n{Q}", "neon")]),
    "squad": (
        {"paragraphs": [{"context": "Air.", "qas": [{"question": Q, "answers": [{"text": "neon"}]}]}]},
        [(f"Air.\n\n{Q}", "neon")],
    ),
    "index": ({"question": Q, "choices": OPTIONS, "answer": 1}, [CHOICE]),
    "letter": ({"question": Q, "A": "tin", "B": "neon", "C": "oak", "answer": "B"}, [CHOICE]),
    "arc": ({"question": Q, "choices": {"text": OPTIONS, "label": list("ABC")}, "answerKey": "B"}, [CHOICE]),
    "listed options": ({"query": CHOICE[0], "choices": list("ABC"), "gold": 1}, [CHOICE]),
    "written out": ({"question": Q, "choices": OPTIONS, "answer": "neon"}, [(Q, "neon")]),
    "completion": ({"prompt": Q, "completion": A}, [(Q, A)]),
    "target": ({"input": Q, "target": A}, [(Q, A)]),
    "text": ({"text": A, "id": 1}, [("", A)]),
    "as before": ({"question": Q, "answer": "[1, 2]", "context": "Air.", "category": "c"}, [(Q, "[1, 2]")]),
}


@pytest.mark.parametrize("suffix", ["json", "jsonl.gz", "csv"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_in_each_format(name, suffix, tmp_path):
    (row, expected), path = LAYOUTS[name], tmp_path / f"data.{suffix}"
    if suffix == "csv":
        pd.DataFrame([row] * 2).to_csv(path, index=False)
    else:
        path.write_bytes(
            json.dumps({"data": [row] * 2}).encode()
            if suffix == "json"
            else gzip.compress(2 * f"{json.dumps(row)}\n".encode())
        )
    assert read_pairs(path) == [Pair(*each) for each in expected] * 2


def test_the_first_accepted_answer_is_taken(tmp_path):
    pd.DataFrame({"question": [Q], "answer": [["neon", "Ne"]]}).to_parquet(tmp_path / "a.parquet")
    assert read_pairs(tmp_path / "a.parquet") == [Pair(Q, "neon")]


@pytest.mark.parametrize(
    ("numbers", "options", "expected"),
    [
        ([0, 1], {}, "tin neon"),
        ([3, 1], {}, "oak tin"),
        ([1, 2], {}, "neon oak"),
        ([1, 2], {"first_choice": 1}, "tin neon"),
        ([0, 3], {}, ""),
    ],
)
def test_numbered_options_count_from_zero_or_one(numbers, options, expected, tmp_path):
    pd.DataFrame({"question": Q, "choices": "['tin' 'neon' 'oak']", "answer": numbers}).to_csv(
        path := tmp_path / "a.csv"
    )
    if not expected:
        with pytest.raises(NcmError, match="from 0, and others from 1"):
            read_pairs(path)
        return
    pairs, how = understood(path, **options)
    assert [pair.answer for pair in pairs] == expected.split() and ("0 is assumed" in how) == (expected == "neon oak")


def test_a_refusal_suggests_the_options_that_work(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text(f"Kind,Question,Best Answer\ngases,{Q},{A}\n")
    assert main(["read", str(path)]) == 2
    assert "'Kind', 'Question', 'Best Answer'" in (said := capsys.readouterr().err) and "--answer 'Best Answer'" in said
    assert main(["read", str(path), "--answer", "best answer", "--dataset", "Kind"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == {"question": Q, "answer": A, "dataset": "gases"} and err.count("\n") == 1


def test_prose_a_folder_and_a_saved_dataset(tmp_path):
    from datasets import Dataset, DatasetDict

    (tmp_path / "prose.txt").write_text("It rained, and\nit poured.\n\n\nThen, it stopped.\n")
    (tmp_path / "gases.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "README.md").write_text("Not data.")
    assert read_pairs(tmp_path) == [
        (Q, A, "gases"),
        ("", "It rained, and it poured.", "prose"),
        ("", "Then, it stopped.", "prose"),
    ]
    DatasetDict({"train": Dataset.from_list([{"messages": CHAT}])}).save_to_disk(tmp_path / "saved")
    assert read_pairs(tmp_path / "saved") == [Pair(Q, A)]


def test_a_dataset_is_streamed_by_name(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "datasets.load_dataset", lambda *a, **k: asked.append((a, k)) or iter([{"question": Q, "answer": A}])
    )
    assert read_pairs("owner/name:main:test") == [Pair(Q, A)]
    assert asked == [(("owner/name", "main"), {"split": "test", "streaming": True})]


@given(st.integers(1, 60), st.integers(0, 99))
def test_a_sample_is_seeded_and_keeps_the_order(limit, seed):
    found = sampled(iter(range(40)), limit, seed)
    assert found == sorted(set(found)) == sampled(range(40), limit, seed) and len(found) == min(limit, 40)


def test_a_small_file_that_unpacks_without_end_is_refused_or_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr("ncm_lib.core.text.datasets.MAX_CHARACTERS", 10**6)
    pq.write_table(
        pa.table({"question": ["Why?"] * 2000, "answer": ["so " * 1300] * 2000}), path := tmp_path / "a.parquet"
    )
    with pytest.raises(NcmError, match="a.parquet: it has more than .* --limit"):
        read_pairs(path)
    assert len(read_pairs(path, limit=5)) == 5


def test_experiments_are_picked_from_a_file_of_any_size(tmp_path, monkeypatch):
    rows = [
        {"text": "You press <<K>>.", "experiment": name, "participant": 1} for name in ("a/1.csv", "b/1.csv", "a/2.csv")
    ]
    (path := tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for module in ("core.text.formats", "human.choices.transcripts"):
        monkeypatch.setattr(f"ncm_lib.{module}.MAX_BYTES", 100)
    with pytest.raises(NcmError, match="experiments="):
        read_transcripts(str(path))
    assert list(read_transcripts(str(path), ["a/"])) == ["a/1.csv", "a/2.csv"]


OVERLAPPING = """File type = "ooTextFile"
Object class = "TextGrid"

0
3
<exists>
1
"IntervalTier"
"word"
0
3
3
0
1.01
"one"
1
2
"say ""two"" !"
2
3
"sp"
"""
CHRONOLOGICAL = """"Praat chronological TextGrid text file"
0 3   ! Time domain.
2   ! Number of tiers.
"IntervalTier" "phone" 0 3
"IntervalTier" "word" 0 3
1 0 0.5
  "W"
! word:
2 0 1.01
  "one"
2 1 2
  "say ""two"" !"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", [OVERLAPPING, CHRONOLOGICAL])
def test_textgrids_as_aligners_write_them(text, encoding, tmp_path):
    (tmp_path / "a.TextGrid").write_text(text, encoding)
    assert read_words(tmp_path / "a.TextGrid").to_numpy().tolist() == [["one", 0, 1.01], ['say "two" !', 1, 2]]


@pytest.mark.parametrize("separator, inside", [(",", ";"), (";", ","), ("\t", "|")])
def test_a_refusal_lists_the_real_columns_when_cells_hold_another_separator(tmp_path, separator, inside):
    rows = [["Question", "Best Answer"], *([f"Why {count}?", inside.join("abcdefghi"[:count])] for count in (9, 7, 1))]
    (path := tmp_path / "lists.csv").write_text("\n".join(map(separator.join, rows)))
    with pytest.raises(NcmError, match="found: 'Question', 'Best Answer'"):
        read_pairs(path)
