"""Task files in each format: every way to save one gives the same rows, and a bad row is named."""

import datetime
import decimal
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freewheel.datafiles.rows import read_rows
from freewheel.errors import InputError

ROWS = [{"id": "007", "question": 'Say "hi", then; stop\nnow'}, {"id": "1e3", "question": "Zürich?"}]
CSV = 'id,question\n007,"Say ""hi"", then; stop\nnow"\n1e3,Zürich?\n'
SEMICOLONS = 'id;question\n007;"Say ""hi"", then; stop\nnow"\n1e3;Zürich?\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8", newline="\n"):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        return [row for _, row in read_rows(str(tmp_path / name))]

    return read


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", f"\n{LINES}\n  \n"),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"tasks": ROWS}, indent=2)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("id,question\n", "\n id , question\n,\n\n").rstrip()),
        ("a.csv", f"My tasks\nMarch,\n\n{CSV}"),
        ("a.csv", f"Tasks, March;\n{SEMICOLONS};\n"),
        ("a.csv", f"sep=;\n{SEMICOLONS}"),
        ("a.csv", ',id,question,\n0,007,"Say ""hi"", then; stop\nnow",\n1,1e3,Zürich?,\n'),
        ("a.tsv", 'id\tquestion\n007\t"Say ""hi"", then; stop\nnow"\n1e3\tZürich?\n'),
    ],
)
def test_every_way_to_save_a_file_gives_the_same_tasks(read, name, text, encoding, newline):
    assert read(name, text, encoding, newline) == ROWS


def test_files_that_could_be_read_in_two_ways(read):
    assert read("a.csv", "q;a\n3/2?;1,5\n5/2?;2,5\n") == [
        {"q": "3/2?", "a": "1,5"},
        {"q": "5/2?", "a": "2,5"},
    ]
    assert read("a.csv", ",q\n0,One\n1,Two\n") == [{"q": "One"}, {"q": "Two"}]
    assert read("a.csv", "q,a\n1,  indented\n") == [{"q": "1", "a": "  indented"}]
    assert read("a.csv", 'q, a\n1, "b, c"\n') == [{"q": "1", "a": "b, c"}]


def test_one_column_and_bare_quotes(read):
    assert read("a.csv", 'question\nOne; two\n"Three, four"\nFive\n') == [
        {"question": text} for text in ("One; two", "Three, four", "Five")
    ]
    assert read("a.tsv", 'q\ta\n"Hi" means?\t1\n') == [{"q": '"Hi" means?', "a": "1"}]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", f"{CSV}\n3,one, two\n", "a.csv, line 6: its 3 cells"),
        ("a.csv", f"{CSV}3\n", "a.csv, line 5: its 1 cells"),
        ("a.csv", f'{CSV}3,"open\n4,x\n', "a.csv, line 5: .* Close every quoted cell"),
        ("a.csv", "q,q\n1,2\n", "line 1: two columns are named 'q'"),
        ("a.jsonl", f"{LINES}\n[1]\n", "a.jsonl, line 4: found a list"),
        ("a.jsonl", f"{LINES}{{}} {{}}\n", "line 3: not valid JSON .Extra data at column 4"),
        ("a.jsonl", '{"a": ' + "[" * 64 + "]" * 64 + "}", "line 1: it is nested over 64"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "line 1: it is nested over 64"),
        ("a.jsonl", '{"a": "' + "x" * 2**24 + '"}', "line 1: the row is over"),
        ("a.json", '[\n{"a": 1},\n{"a":\n oops}]', "a.json, line 4: not valid JSON"),
        ("a.json", '[\n{"a": 1},\n7]', "a.json, row 2: found a int"),
        ("a.json", '[\n{"a": 1}', "line 2: not valid JSON .Expecting ','"),
        ("a.json", '[\n{"a": 1},\n]', "line [23]: not valid JSON"),
        ("a.json", '[{"a": 1}, {"a": "\\ud800"}]', "row 2: .* half of a surrogate pair"),
        ("a.jsonl", '{"a": "\\ud800"}', "line 1: .* half of a surrogate pair"),
        ("a.json", '{"train": [{"a": 1}],\n "val": []}', "an object with the keys .'train', 'val'"),
        ("a.json", '{"question": ["a", "b"], "answer": [1, 2]}', "not a list of objects"),
        ("a.parquet", "text", "can't be read as Parquet"),
        ("a.xlsx", "", "no known format"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_file_and_line(read, name, text, words):
    with pytest.raises(InputError, match=words):
        read(name, text)


def test_images_in_parquet_become_parts_and_a_path_stays_text(tmp_path):
    path = str(tmp_path / "a.parquet")
    held = {"bytes": b"\x89PNG..", "path": "a.png"}
    named = {"bytes": None, "path": "a.png"}
    pq.write_table(pa.Table.from_pylist([{"images": [held, named], "raw": held["bytes"]}]), path)
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORy4u"}}
    assert list(read_rows(path)) == [(1, {"images": [part, named], "raw": part})]


def test_parquet_gives_what_json_can_hold(tmp_path, monkeypatch):
    path = str(tmp_path / "a.parquet")
    row = {
        "id": "007",
        "n": 1,
        "day": datetime.date(2020, 1, 2),
        "parts": [{"price": decimal.Decimal("1.50")}],
    }
    pq.write_table(pa.Table.from_pylist([row]), path)
    assert list(read_rows(path)) == [(1, row | {"day": "2020-01-02", "parts": [{"price": "1.50"}]})]
    pq.write_table(pa.table({"image": [None, b"x"]}), path)
    with pytest.raises(InputError, match="row 2, column 'image'"):
        list(read_rows(path))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match="extra 'datasets'"):
        list(read_rows(path))


def test_a_hugging_face_data_set_is_read_by_split(tmp_path):
    from datasets import Dataset, DatasetDict

    whole = Dataset.from_list(ROWS)
    DatasetDict(train=whole.select([1, 0]), validation=whole.select([0])).save_to_disk(tmp_path)
    assert [row for _, row in read_rows(str(tmp_path))] == ROWS[::-1]
    assert [row for _, row in read_rows(str(tmp_path), "val")] == ROWS[:1]
    with pytest.raises(InputError, match=r"no split 'trian'.*Did you mean 'train'"):
        read_rows(str(tmp_path), "trian")
