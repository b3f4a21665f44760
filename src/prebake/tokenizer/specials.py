"""Text that spells a control token: finding it, and keeping it from becoming that token.

To keep it as text, the user's spellings are disguised before any template sees them. Before tokenizing, the
disguises are swapped onto the template's own tokens, and a tokenizer that knows only the disguises does the rest.
A disguise has the length of its token, so character ranges hold throughout.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress, count, repeat
from operator import contains

from prebake.tokenizer.spec import TokenizerSpec

_PRIVATE_USE = 0x10F000
_QUOTED = 0x800  # how far above a disguise's first character that of a quotation lies
_ROLE = re.compile(r"\b(?:system|user|assistant|tool)\b")


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(filter(None, texts), key=lambda text: (-len(text), text)))) or "(?!)"


def holding_any(texts: Sequence[str], characters: Iterable[str]) -> set[int]:
    """The numbers of the texts that hold one of these. It is many times faster than a pattern."""
    holds = (map(contains, texts, repeat(character)) for character in characters)
    return {number for flags in holds for number in compress(count(), flags)}


def is_markup(token: str) -> bool:
    """Whether an added token could be a tag. Others are words, runs of whitespace or signs, which any text holds."""
    return len(token.strip()) > 2 and re.fullmatch(r"[\w\s]+", token) is None


def written_by(template: str, spec: TokenizerSpec) -> set[str]:
    """The added tokens that a chat template writes: as they are, as a variable such as eos_token, or around a role."""
    named = {token for role, token in spec.roles.items() if role in template}
    tags = (token.content for token in spec.added if is_markup(token.content))
    return {tag for tag in tags if tag in named or all(part in template for part in _ROLE.split(tag))}


class Specials:
    """Finds and disguises the `control` tokens. The `disguises` depend on the tokenizer alone."""

    def __init__(self, spec: TokenizerSpec, control: Collection[str] = ()) -> None:
        tokens = [token.content for token in spec.added if token.special or is_markup(token.content)]
        marks = {first: chr(_PRIVATE_USE + n) for n, first in enumerate(sorted({token[0] for token in tokens}))}
        self.disguises = {token: marks[token[0]] + token[1:] for token in tokens}
        self.control = {token for token in control if token in self.disguises}
        self._openers = sorted({token[0] for token in self.control})
        self._swaps = self.disguises | {disguise: token for token, disguise in self.disguises.items()}

    @functools.cached_property
    def _spelled(self) -> re.Pattern[str]:
        return re.compile(any_of(self.control))

    @functools.cached_property
    def _disguised(self) -> re.Pattern[str]:
        return re.compile(any_of(self.disguises[token] for token in self.control))

    @functools.cached_property
    def _quoted(self) -> re.Pattern[str]:
        return re.compile(any_of(_shifted(disguise, _QUOTED) for disguise in self.disguises.values()))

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
        opened = list(holding_any(texts, self._openers))
        return set(compress(opened, map(self._spelled.search, map(texts.__getitem__, opened))))

    def protect(self, text: str) -> str:
        """The user's text with each spelling of a control token disguised."""
        while self.spelled_in(text):  # spellings can overlap
            text = self._spelled.sub(lambda match: self.disguises[match[0]], text)
        return text

    def protected_in(self, text: str) -> Iterator[tuple[int, str]]:
        """Where a text holds a disguise, and of which token."""
        return ((match.start(), self._swaps[match[0]]) for match in self._disguised.finditer(text))

    def quoted(self, text: str) -> str:
        """Change a text's disguises to a second kind, which `protected_in` does not find and only `unquoted` undoes."""
        return self._disguised.sub(lambda match: _shifted(match[0], _QUOTED), text)

    def unquoted(self, text: str) -> str:
        return self._quoted.sub(lambda match: _shifted(match[0], -_QUOTED), text)

    def swap(self, text: str) -> str:
        """A rendered text with the user's spellings restored, and the template's own tokens disguised instead."""
        return self._either.sub(lambda match: self._swaps[match[0]], text)


def _shifted(text: str, by: int) -> str:
    return chr(ord(text[0]) + by) + text[1:]
