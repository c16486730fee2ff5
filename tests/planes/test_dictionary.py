"""The radix sort of strings, compared with Python's sort."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptreedb.planes.dictionary import encode_dictionary


def assert_dictionary_matches(texts):
    codes, dictionary = encode_dictionary(texts)
    words = sorted({text for text in texts.to_pylist() if text is not None}, key=str.encode)
    indices = {word: index for index, word in enumerate(words)}
    assert dictionary.to_pylist() == words
    assert codes.tolist() == [indices.get(text, 0) for text in texts.to_pylist()]


@given(st.lists(st.none() | st.text() | st.text("\0a", max_size=17), max_size=80), st.text())
def test_dictionary_of_arbitrary_strings_is_sorted(texts, last):
    assert_dictionary_matches(pa.array(["sliced off", *texts, last])[1:])


@pytest.mark.parametrize("prefix", [0, 6, 7, 8, 14, 300])
@pytest.mark.parametrize("letters", ["\0", "ab", "\0aé\U0010ffff", "0123456789abcdef"])
def test_dictionary_of_strings_with_a_common_prefix_is_sorted(prefix, letters):
    random = np.random.default_rng(prefix)
    characters = "".join(letters[i] for i in random.integers(0, len(letters), 5000))
    texts = ["x" * prefix + characters[i : i + size] for i, size in enumerate(random.integers(0, 24, 5000))]
    assert_dictionary_matches(pa.array(texts, pa.large_string()))
