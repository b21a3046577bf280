"""Framing gives the same lines however the output is cut into reads."""

import pytest

from orca_trio._process.lines import LineFramer, LineTooLong


@pytest.mark.parametrize("size", range(1, 16))
def test_only_lf_ends_a_line_and_the_limit_does_not_count_it(size):
    framer, output = LineFramer(4), b"abcd\n\na\rb\r\nlast"
    reads = [b"", *(output[start : start + size] for start in range(0, len(output), size))]
    lines = [line for data in reads for line in framer.feed(data)] + framer.finish()
    assert lines == [b"abcd\n", b"\n", b"a\rb\r\n", b"last"]


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_one_byte_more_is_too_long_and_costs_no_earlier_line(end):
    with pytest.raises(LineTooLong) as raised:
        LineFramer(4).feed(b"ok\nabcde" + end)
    assert raised.value.lines == [b"ok\n"]
