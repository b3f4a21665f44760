"""A chat as several documents, where one cannot train all of its replies.

Templates such as Qwen3's keep the reasoning of the last turn alone. Here each turn is the last one of its own chat,
which is how the model sees it when it writes that turn.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from prebake.errors import BadRecord
from prebake.records.chat.messages import Chat, answered_turns
from prebake.records.chat.template import ChatTemplate, NotWhole, Rendered

_SAMPLES = 32  # of a long chat's documents, which are measured before any is made


def documents_of(chat: Chat, template: ChatTemplate, train_on: str, divisible: bool) -> list[tuple[Chat, Rendered]]:
    """One document for the whole chat, or else one for each turn, which trains that turn alone or nothing."""
    if train_on != "each_reply":
        try:
            return [(chat, template.render(chat, train_on))]
        except NotWhole:
            if train_on == "everything" or not divisible:
                raise
    turns = answered_turns([message["role"] for message in chat.messages])
    turns = [turns[-1][-1:]] if train_on == "last_reply" else turns
    documents, size = [], 0
    for said, rendered in _rendered(chat, template, turns, "last_reply" if train_on == "last_reply" else "each_reply"):
        documents.append((said, rendered))
        size += len(rendered.text)
        _check_size(0.9 * size, template)  # with a margin, since the earlier estimate runs a little low
    return documents


def _rendered(
    chat: Chat, template: ChatTemplate, turns: Sequence[list[int]], train_on: str
) -> Iterator[tuple[Chat, Rendered]]:
    """A document for each of these groups of replies, but for those that are all switched off."""
    turns = [replies for replies in turns if not chat.untrained.issuperset(replies)]
    numbers = sorted({(len(turns) - 1) * step // _SAMPLES for step in range(_SAMPLES + 1)}) if turns else []
    sizes = [template.size_of(_up_to(chat, turns[number])) for number in numbers if len(turns) > _SAMPLES]
    between = zip(pairwise(numbers), pairwise(sizes), strict=False)
    _check_size(sum((last - first) * min(ends) for (first, last), ends in between), template)
    for replies in turns:
        said = _up_to(chat, replies)
        try:
            yield said, template.render(said, train_on)
        except NotWhole:
            if len(replies) == 1:
                raise
            yield from _rendered(chat, template, [[reply] for reply in replies], "last_reply")


def _up_to(chat: Chat, replies: list[int]) -> Chat:
    return chat._replace(
        messages=chat.messages[: replies[-1] + 1],
        untrained=chat.untrained.intersection(replies),
        holes=tuple((index, hole) for index, hole in chat.holes if index in replies),
    )


def _check_size(size: float, template: ChatTemplate) -> None:
    if size > template.max_size:
        raise BadRecord(
            "each reply of this chat is trained after its own copy of the turns before it, and those copies exceed "
            "max_record_size",
            "Raise --max-record-size. To train the chat once, without the reasoning that its template then drops, "
            "pass --train-on replies --ignore reasoning",
        )
