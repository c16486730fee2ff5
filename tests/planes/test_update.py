"""An updated chunk equals the chunk that encoding the updated values gives."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.planes import encode_chunk, update_chunk
from tests.support.columns import build_column

STRINGS = st.none() | st.text("a\0zé表", max_size=2)


@settings(max_examples=120)
@given(st.sampled_from([pa.string(), pa.binary()]), st.lists(STRINGS, min_size=1, max_size=12), st.data())
def test_dictionary_merge_matches_encoding_from_scratch(data_type, strings, data):
    assignments = data.draw(st.lists(st.tuples(st.integers(0, len(strings) - 1), STRINGS), min_size=1))
    offsets, values = zip(*assignments, strict=True)
    [chunk] = build_column(pa.array(strings, data_type)).chunks
    header, buffer, _ = update_chunk(chunk, np.array(offsets), pa.array([None, *values], data_type)[1:])
    expected = [dict(assignments).get(offset, string) for offset, string in enumerate(strings)]
    assert (header, buffer) == encode_chunk(pa.array(expected, data_type))
