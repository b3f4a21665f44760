"""The passages of a dropped document and of its match that the report shows."""

from prebake.dedupe.contamination import ItemIndex
from prebake.inspection.dropped import Dropped, Quoted

_SHOWN = 600  # characters of each side
_WINDOW, _STEP = 300, 100  # a run of words is looked for in overlapping windows of so many characters


def shortened(pair: Dropped) -> Dropped:
    """Duplicates are shown from their start. A document and a test item are shown from near the words they share."""
    document, match = pair.document, pair.match
    if match is None or pair.similarity is not None:
        return pair._replace(document=_passage(document, 0), match=match and _passage(match, 0))
    document = _passage(document, _shared_start(document.text, match.text))
    return pair._replace(document=document, match=_passage(match, _shared_start(match.text, document.text)))


def _shared_start(text: str, other: str) -> int:
    """Where the first window of `text` begins that holds a run of the other's words, or 0 if none does."""
    windows = [text[start : start + _WINDOW] for start in range(0, len(text), _STEP)]
    return min(ItemIndex([other]).search(windows), default=0) * _STEP


def _passage(side: Quoted, start: int) -> Quoted:
    before, after = "[…] " if start else "", " […]" if start + _SHOWN < len(side.text) else ""
    return side._replace(text=before + side.text[start : start + _SHOWN] + after)
