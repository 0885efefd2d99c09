from freewheel.runtime.spans import SpanRecorder


def test_close_spans_merge_without_counting_their_gaps():
    recorder = SpanRecorder()
    for name, start, end in [("a", 0, 1), ("a", 1.01, 2.01), ("b", 2.01, 3), ("b", 5, 6)]:
        recorder.add(name, start, end)
    spans = [(span.activity, span.start, span.end, round(span.busy, 6)) for span in recorder.take()]
    assert spans == [("a", 0, 2.01, 2), ("b", 2.01, 3, 0.99), ("b", 5, 6, 1)]
