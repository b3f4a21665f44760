import json
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from prebake.readers.json_faults import first_fault

VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES, st.data())
def test_the_fault_is_the_one_that_the_standard_library_finds(value, data):
    text = json.dumps(value)
    place = data.draw(st.integers(0, len(text)))
    text = (
        text[:place]
        + data.draw(st.sampled_from([*'{}[]",:\\\tx0 ', ""]))
        + text[place + data.draw(st.integers(0, 2)) :]
    )
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        cause, position = first_fault(text)
        assume(sys.version_info < (3, 13) or "trailing comma" not in error.msg)  # a newer wording than release 1's
        assert error.msg.lower().startswith(cause.lower())
        assert position == (len(text) if cause == "unterminated string" else error.pos)


@pytest.mark.parametrize(
    ("text", "fault"),
    [("[1,]", ("expecting value", 3)), ('{"a": 1} x', ("extra data", 9)), ('"a\\q"', ("invalid \\escape", 2))],
)
def test_the_words_are_those_that_release_1_stored(text, fault):
    assert first_fault(text) == fault
