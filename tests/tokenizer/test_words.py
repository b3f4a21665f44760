import pytest

from prebake.tokenizer.engine import MAX_WORD, has_overlong_word
from tests.records.helpers import encode, ids
from tests.support import GPT2_END


@pytest.mark.parametrize("character", ["a", "7", " ", "=", "_", "é"])
def test_the_limit_is_exact_for_every_sort_of_word(character):
    before = "0a" * 1001 if character == "7" else "a0" * 1001
    word = character * (MAX_WORD // len(character.encode()))
    assert not has_overlong_word(before + word + before[::-1])
    assert has_overlong_word(before + word + character + before[::-1])


def test_a_long_text_without_spaces_is_no_long_word():
    assert not has_overlong_word("港の灯。" * MAX_WORD)


def test_an_overlong_word_is_a_bad_record_and_its_neighbours_stay():
    encoded = encode([{"text": "Hello"}, {"text": "a" * (MAX_WORD + 1)}, {"text": "Hello"}])
    assert ids(encoded) == [[15496, GPT2_END]] * 2
    [(index, bad)] = encoded.rejects
    assert index == 1
    assert "a word larger than 8 MiB" in bad.cause
