import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkml import SparkMLError
from sparkml.tfrecord.framing import frame, read_records

payloads = st.lists(st.binary(max_size=40), min_size=1, max_size=5)


@given(payloads)
def test_records_round_trip(records):
    assert list(read_records(io.BytesIO(b"".join(map(frame, records))), "file")) == records


@given(payloads, st.data())
def test_any_flipped_bit_is_reported_at_its_record(records, data):
    framed = list(map(frame, records))
    index = data.draw(st.integers(0, len(records) - 1))
    start = len(b"".join(framed[:index]))
    damaged = bytearray(b"".join(framed))
    damaged[start + data.draw(st.integers(0, len(framed[index]) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(SparkMLError, match=f"some.tfrecords.* offset {start}:"):
        list(read_records(io.BytesIO(damaged), "some.tfrecords"))


@given(st.binary(max_size=40), st.data())
def test_a_cut_record_is_reported(record, data):
    cut = frame(record)[: data.draw(st.integers(1, len(record) + 15))]
    with pytest.raises(SparkMLError, match="offset 17: the file is cut short"):
        list(read_records(io.BytesIO(frame(b"a") + cut), "file"))
