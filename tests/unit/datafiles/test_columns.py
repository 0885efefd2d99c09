"""Task files as people have them: other names for the columns, nested ones, and rows that are no tasks."""

import csv
import io
import random

import pytest

from freewheel.datafiles.columns import with_columns
from freewheel.datafiles.rows import read_rows
from freewheel.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        return [row for _, row in read_rows(str(tmp_path / name))]

    return read


@pytest.mark.parametrize("header", ["question", "Question", "aufgabe", "Math problem"])
@pytest.mark.parametrize(
    "rows",
    [
        ["Solve |x| = 3", "Solve |y| = 4", "Solve |z| = 5"],
        ["Find P(A|B)", "Find P(C|D)"],
        ["If x = 2, what is 3x?", "If y = 3, what is 2y?"],
        ["Set a = 1; print a", "Set b = 2; print b"],
        ["Hello, world", "Thanks, friend"],
        ['"Hi" means what?', "Why?"],
    ],
)
def test_a_file_of_one_column_keeps_every_row_whole(read, header, rows):
    assert read("\n".join([header, *rows])) == [{header: row} for row in rows]


def test_a_column_of_plain_words_is_not_split_under_a_usual_name(read):
    assert read("question\ncat|dog\nred|blue\n") == [{"question": "cat|dog"}, {"question": "red|blue"}]


def test_a_title_may_hold_another_delimiter(read):
    assert read("Tasks, March\nquestion;answer\nWhy?;5\n") == [{"question": "Why?", "answer": "5"}]
    assert read("question;price, net\nWhy?;5\nHow, then?;6\n")[1] == {
        "question": "How, then?",
        "price, net": "6",
    }
    assert read("tasks\nquestion, answer\nWhy?, 5\n") == [{"question": "Why?", "answer": "5"}]
    assert read('"two\nlines",b\n1,2\n') == [{"two\nlines": "1", "b": "2"}]
    assert read("") == read("sep=;\n") == read("question,answer\n") == []


def random_row(names, rng):
    return {name: "x1 " + "".join(rng.choices("ab ,;|\t\"'\n=", k=rng.randrange(8))) for name in names}


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_the_csv_module_writes_is_read_back(read, delimiter):
    rng = random.Random(delimiter)
    for _ in range(100):
        names = ["question", "answer", "note"][: rng.randint(1, 3)]
        rows = [random_row(names, rng) for _ in range(rng.randint(1, 6))]
        file = io.StringIO()
        file.write(rng.choice(["", "My tasks\n\n"]) if len(names) > 1 else "")
        writer = csv.DictWriter(file, names, delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        assert read(file.getvalue()) == rows


BODY = "What is 1+2?,3\nWhat is 2+2?,4\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{BODY}Total,7\n", "line 4: .* totals"),
        (f"{BODY}Total score,3\n", "line 4: .* totals"),
        (f"{BODY}\nGrand total:,\n", "line 5: .* totals"),
        (f"{BODY}合计,7\n", "line 4: .* totals"),
        (f"{BODY},7\n", "line 4: .* totals"),
        (f",-\n{BODY}", "line 2: .* units"),
        (f",kg\n{BODY}", "line 2: .* units"),
        (f"(text),[m/s]\n{BODY}", "line 2: .* units"),
        (f"string,integer\n{BODY}", "line 2: .* units"),
    ],
)
def test_a_row_of_totals_or_units_is_refused(read, text, words):
    with pytest.raises(InputError, match=words):
        read(f"question,answer\n{text}")


@pytest.mark.parametrize(
    "row", ["Total of 3 and 4?,7", "Another word for sum?,total", "Name 3.14159,pi", "3+4,(B)"]
)
def test_a_task_that_looks_a_little_like_one_is_kept(read, row):
    assert len(read(f"question,answer\n{row}\n{BODY}")) == len(read(f"question,answer\n{BODY}{row}\n")) == 3


def test_paths_reach_into_tables_and_lists():
    row = {"a.b": 1, "A": {"c": [{"d": 2}, {"d": 3}]}, "answer": "stale"}
    paths = {"dotted": "a.b", "each": "a.c.d", "last": "a.c.-1.d", "answer": "extra.truth"}
    first, second = with_columns([row, {"extra": {"truth": 4}}], paths, "file")
    assert first == {"a.b": 1, "A": row["A"], "dotted": 1, "each": [2, 3], "last": 3}
    assert second["answer"] == 4
    with pytest.raises(InputError, match=r"columns.x: file has no column 'A.cc'. Did you mean 'A.c'"):
        list(with_columns([row], {"x": "A.cc"}, "file"))


@pytest.mark.parametrize(
    "text", ["question\nGiven the text, answer\nYes, please", "question\ntext, more\na, b", "Rule\nx|y\na|b"]
)
def test_a_first_task_is_not_taken_for_the_header(read, text):
    header, *rows = text.split("\n")
    assert read(text) == [{header: row} for row in rows]


def test_a_title_that_splits_like_the_header_is_refused(read):
    with pytest.raises(InputError, match=r"line 1: .* title above the header on line 2"):
        read("Tasks, March\nquestion,answer\nWhy?,5\n")


def test_a_title_may_be_one_word(read):
    assert read("export\nfrage;antwort\nWarum?;5\n") == [{"frage": "Warum?", "antwort": "5"}]
    assert read("Questions\nq,answer\nWhy?,5\n") == [{"q": "Why?", "answer": "5"}]


def test_an_empty_column_does_not_make_the_last_task_a_total(read):
    assert len(read("n,square,note\n1,1,\n2,4,\n3,9,\n")) == 3
