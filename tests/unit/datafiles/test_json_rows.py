"""JSON Lines in each encoding, and with bad rows."""

import pytest

from freewheel.datafiles.json_rows import read_json_lines
from freewheel.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, encoding):
    (tmp_path / "t.jsonl").write_bytes('{"q": "é\u2028"}\r\n\r\n {"q": "007"}'.encode(encoding))
    assert [row for _, row in read_json_lines(tmp_path / "t.jsonl")] == [{"q": "é\u2028"}, {"q": "007"}]


@pytest.mark.parametrize(
    "line", [b"{'q': 1}", b"[1]", b'{"q": "\xe9"}', b'{"q": "\\ud800"}', b"[" * 10**5], ids=len
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line):
    (tmp_path / "t.jsonl").write_bytes(b'{"q": 1}\n\n' + line)
    with pytest.raises(InputError, match=r"t\.jsonl, line 3"):
        list(read_json_lines(tmp_path / "t.jsonl"))
