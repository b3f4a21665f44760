"""The kinds of data, one to a file. A new one subclasses `Kind`, and is listed here and in `KindName`."""

from typing import Any

from prebake.recipe.schema import KindName, Source
from prebake.records.kinds.alpaca import Alpaca
from prebake.records.kinds.base import Kind
from prebake.records.kinds.caption import Caption
from prebake.records.kinds.chat import Chat
from prebake.records.kinds.completion import Completion
from prebake.records.kinds.feedback import Feedback
from prebake.records.kinds.preference import Preference
from prebake.records.kinds.rendered import Rendered
from prebake.records.kinds.text import Text
from prebake.records.kinds.tokens import Tokens

_Kinds = tuple[type[Kind[Any]], ...]

# A record is of the first kind that finds its columns, or else of the first that guesses them.
_FINDING_ORDER: _Kinds = (Preference, Feedback, Rendered, Tokens, Chat, Alpaca, Completion, Text, Caption)
GUESSING_ORDER: _Kinds = (Chat, Rendered, Text, Caption)
KINDS: dict[KindName, type[Kind[Any]]] = {kind.name: kind for kind in _FINDING_ORDER}


def kind_of(source: Source) -> type[Kind[Any]]:
    """The kind of a source that has been recognised."""
    return KINDS[source.kind or "text"]
