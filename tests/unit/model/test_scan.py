import pytest

from freewheel.model.recurrent import scan

from support.models import (
    CPU,
    assert_scan_is_plain,
)


@pytest.mark.parametrize("seed", range(16))
def test_the_chunked_scan_is_the_token_by_token_one_on_any_tree(seed, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_LENGTHS", [scan.CHUNK_LENGTHS[seed % 4]])
    assert_scan_is_plain(scan.ChunkedScan, seed, has_delta_rule=seed < 8, device=CPU, tolerance=1e-4)
