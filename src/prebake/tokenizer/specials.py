"""Text that spells a special token: finding it, and keeping it from becoming that token.

To keep it as text, the user's spellings are disguised before any template sees them. After rendering, the
disguises are swapped onto the template's own tokens, and a tokenizer that knows only the disguises does the rest.
A disguise has the length of its token, so character ranges hold throughout.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from operator import contains

from prebake.tokenizer.spec import TokenizerSpec

_PRIVATE_USE = 0x10F000


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(filter(None, texts), key=lambda text: (-len(text), text)))) or "(?!)"


class Specials:
    """The special tokens of one tokenizer, and their `disguises`."""

    def __init__(self, spec: TokenizerSpec) -> None:
        tokens = [token.content for token in spec.added if token.special]
        self._openers = sorted({token[0] for token in tokens})
        self.disguises = {token: chr(_PRIVATE_USE + self._openers.index(token[0])) + token[1:] for token in tokens}
        self._swaps = self.disguises | {disguise: token for token, disguise in self.disguises.items()}

    @functools.cached_property
    def _spelled(self) -> re.Pattern[str]:
        return re.compile(any_of(self.disguises))

    @functools.cached_property
    def _either(self) -> re.Pattern[str]:
        return re.compile(any_of(self._swaps))

    def spelled_in(self, text: str) -> bool:
        for opener in self._openers:  # many times faster than the pattern, and most texts stop here
            if opener in text:
                return self._spelled.search(text) is not None
        return False

    def spelled_among(self, texts: Sequence[str]) -> set[int]:
        """The numbers of the texts for which `spelled_in` is true, found without a Python call for each."""
        holds = (map(contains, texts, repeat(opener)) for opener in self._openers)
        opened = list({number for flags in holds for number in compress(count(), flags)})
        return set(compress(opened, map(self._spelled.search, map(texts.__getitem__, opened))))

    def protect(self, text: str) -> str:
        """The user's text with each spelling of a special token disguised."""
        while self.spelled_in(text):  # spellings can overlap
            text = self._spelled.sub(lambda match: self.disguises[match[0]], text)
        return text

    def swap(self, text: str) -> str:
        """A rendered text with the user's spellings restored, and the template's own tokens disguised instead."""
        return self._either.sub(lambda match: self._swaps[match[0]], text)
