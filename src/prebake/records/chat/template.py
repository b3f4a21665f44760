"""A chat template: the text of a chat, checked for losses, and the characters of it that are trained."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prebake.errors import BadRecord, UsageError
from prebake.messages import EMPTY_REPLY, LOST_REASONING, NO_END
from prebake.records.budget import DEFAULT_SIZE, check_rendered
from prebake.records.chat.dialect import Dialect
from prebake.records.chat.environment import CompiledTemplate
from prebake.records.chat.marks import Exemption, Marks, Piece, PlacedPiece, trace_holes
from prebake.records.chat.messages import Chat, Message, Span, answered_turns, subtract
from prebake.records.chat.replies import (
    NAME_MARKERS,
    MessageSpan,
    ReplyFinder,
    assign,
    replies_by_markers,
    through_their_ends,
)
from prebake.records.chat.shortcuts import Searched, Skeletons, search
from prebake.records.chat.turns import learn_turns
from prebake.records.values import excerpt

_KEEP_CALLS = "Name a template that renders such tool calls with --chat-template"
_EXEMPTIONS = tuple(Exemption)
_MOST_PATTERNS = 2**16


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # the trained characters, in order; none if the chat has no reply to train
    notes: tuple[str, ...]


class NotWhole(BadRecord):
    """The chat cannot be trained as one document, although one document for each turn may work."""


class ChatTemplate:
    """Renders chats, and finds their replies: by generation tags, by markers, or by what the template writes."""

    def __init__(
        self,
        template: str,
        variables: Mapping[str, Any],
        special: Sequence[str],
        stop: Sequence[str],
        response_marker: str | None = None,
        instruction_marker: str | None = None,
        train_on: str = "replies",
        max_size: int = DEFAULT_SIZE,
        *,
        needs_reasoning: bool = True,
        as_written: bool = False,
    ) -> None:
        """`special` and `stop` are the texts of the tokenizer's added tokens and of its stop tokens.

        A template whose replies cannot be found is refused, unless `train_on` is "everything".
        With `as_written`, replies are trained even if they are empty, or lose their end or their reasoning.
        """
        compiled = CompiledTemplate(template, variables, max_size)
        self.max_size = max_size
        self.dialect = Dialect(compiled)
        self._needs_reasoning, self._as_written = needs_reasoning and not as_written, as_written
        self._markers = (response_marker, instruction_marker) if response_marker else None
        self._tagged = compiled.has_tags and not response_marker
        self._is_given = bool(self._tagged or self._markers)  # tags or markers say where the replies are
        turns = learn_turns(self.dialect, special, stop)
        is_traced = not (self._is_given or train_on == "everything")
        self._openers = turns.openers if is_traced or not as_written else {}
        if self._openers:
            turns = turns._replace(endings=[opener.strip() for opener in self._openers.values()], call_endings=[])
        self.endings = turns.endings
        # DeepSeek's templates close the list of calls, and end the turn, only after several calls.
        lone, several = (*turns.call_endings, "", "")[:2]
        self._unclosed = (lone, several[len(lone) :]) if several.startswith(lone) and not as_written else ("", "")
        self._added_end = "" if turns.endings or as_written else variables.get("eos_token", "")
        self._stop = (*turns.endings, *turns.call_endings, *stop) if turns.endings else tuple(stop)
        self._finder = ReplyFinder(turns, stop)
        self._skeletons = Skeletons(self.trace, [header.prompt for header in turns.headers.values()])
        self._patterns: set[int] = set()  # those for which a search is trusted
        if not is_traced:
            return
        if not turns.endings:
            raise UsageError(
                "The chat template has no token that ends every reply, nor one that always opens the next turn, "
                "so a model would not learn to stop.\n"
                f"{NAME_MARKERS}, or name a template that has an end token or generation tags with --chat-template."
            )
        if "user" not in turns.headers:
            raise UsageError(f"The chat template puts nothing between a question and its reply.\n{NAME_MARKERS}.")

    def render(self, chat: Chat, train_on: str) -> Rendered:
        """A chat's text and trained characters. With "each_reply", only the last turn is trained."""
        roles = [message["role"] for message in chat.messages]
        if not roles or ("assistant" not in roles and train_on != "everything"):
            return Rendered("", [], ())
        try:
            if not chat.plain:
                chat = chat._replace(messages=self._convert_calls(chat.messages))
            text = check_rendered(self._text(chat, chat.messages), self.max_size)
            if chat.is_bare and not self._markers and (spans := self._skeletons.find(chat, roles, train_on, text)):
                return Rendered(text, spans, ())
            return self.trace(chat, train_on, text, None if self._is_given else search(chat.messages, text))
        except RecursionError:
            raise BadRecord("the chat is nested too deeply") from None

    def size_of(self, chat: Chat) -> int:
        """The length of a chat's text, which takes far less time than to find its replies."""
        return len(self._text(chat, chat.messages if chat.plain else self._convert_calls(chat.messages)))

    def trace(self, chat: Chat, train_on: str, text: str | None = None, searched: Searched | None = None) -> Rendered:
        """`render` without the short cuts. Calls must be converted. `text` and `searched` each save one rendering."""
        messages = chat.messages
        roles = [message["role"] for message in messages]
        text = self._text(chat, messages) if text is None else text
        if searched and searched.pattern in self._patterns:
            pieces, found, blocks = searched.pieces, searched.found, list[Span]()
        else:
            pieces, found, blocks = self._locate(chat, text)
            if searched and len(self._patterns) < _MOST_PATTERNS and self._agrees(chat, text, searched, pieces, found):
                self._patterns.add(searched.pattern)
        wanted = _replies_to_train(roles, train_on)
        trained, notes = wanted - chat.untrained, tuple[str, ...]()
        skips_empty = train_on != "everything" and not self._as_written
        if skips_empty and (empty := {n for n in trained if _is_empty(messages[n])}):
            trained, notes = trained - empty, (EMPTY_REPLY,)
        lost = self._check_losses(messages, pieces, found)
        if self._needs_reasoning and (missed := lost & trained):
            raise _lost_reasoning(messages[min(missed)], train_on)
        if lost & wanted if train_on == "each_reply" else lost:  # another document trains an earlier turn's
            notes += (LOST_REASONING,)
        if train_on == "everything" and not (chat.untrained or chat.holes):
            return Rendered(text, [(0, len(text))], notes)

        runs = _runs(roles, pieces, found)
        if self._tagged:
            replies = assign(blocks, messages, runs)
        elif self._markers:
            replies = replies_by_markers(text, messages, runs, self._markers, self._stop)
        else:
            replies = self._finder.find(text, messages, runs)
        if self._is_given and not self._as_written:
            replies = through_their_ends(replies, text, self._stop)
        spans = _trained(replies, trained, train_on, len(text))
        needs_end = self._is_given and spans and train_on != "everything"
        if needs_end and not any(text[start:end].rstrip().endswith(self._stop) for start, end in spans):
            if not self._as_written:
                raise NotWhole(
                    "by the template's generation tags or the markers, no reply is followed by a token that ends it",
                    "Name a template that ends each reply with --chat-template",
                )
            notes += (NO_END,)
        if chat.holes:
            spans = subtract(spans, trace_holes(chat, text, lambda marked: self._text(chat, marked)))
        return Rendered(text, spans, notes)

    def _text(self, chat: Chat, messages: list[Message], tags: tuple[str, str] | None = None) -> str:
        """The text of these messages, with all else that the chat gives the template."""
        text = self.dialect.render(messages, chat.tools, chat.plain, False, tags, chat.documents, chat.variables)
        if messages[-1]["role"] != "assistant":
            return text
        # The model must learn to stop after the last reply, even if the template leaves that open.
        calls, (lone, rest) = "tool_calls" in messages[-1], self._unclosed
        if self._openers:
            return text + self._openers.get("tool" if calls else "user", self._openers["user"])
        if not (self._added_end or (calls and rest)):
            return text
        bare = (text.replace(tags[1], "") if tags else text).rstrip()
        if self._added_end:
            return text if bare.endswith(self._stop) else text + self._added_end
        return text + rest if bare.endswith(lone) else text

    def _convert_calls(self, messages: list[Message]) -> list[Message]:
        if not self.dialect.has_calls and any("tool_calls" in message for message in messages):
            raise BadRecord("the chat template drops tool calls", _KEEP_CALLS)
        return self.dialect.convert_calls(messages)

    def _locate(self, chat: Chat, text: str) -> tuple[list[Piece], list[PlacedPiece], list[Span]]:
        for exemption in _EXEMPTIONS:
            marks = Marks(text, exemption)
            tags = marks.tags() if self._tagged else None
            try:
                marked_text = self._text(chat, marks.apply(chat.messages), tags)
            except BadRecord:
                continue
            if places := marks.read(marked_text, text):
                return marks.pieces, *places
        raise BadRecord(
            "the chat template rewrites this chat so that its messages cannot be traced in the text",
            "Name another template with --chat-template",
        )

    def _agrees(self, chat: Chat, text: str, searched: Searched, pieces: list[Piece], found: list[PlacedPiece]) -> bool:
        """Whether the marks show that nothing is lost, and lead to the same replies as the search."""
        roles = [message["role"] for message in chat.messages]
        marked, hits = _runs(roles, pieces, found), _runs(roles, searched.pieces, searched.found)
        if len({number for start, end, number in found if start < end}) < len(pieces):
            return False
        if [(start, index) for start, _, index in marked] != [(start, index) for start, _, index in hits]:
            return False
        try:
            return self._finder.find(text, chat.messages, marked) == self._finder.find(text, chat.messages, hits)
        except BadRecord:
            return False

    def _check_losses(self, messages: list[Message], pieces: list[Piece], found: list[PlacedPiece]) -> set[int]:
        """Refuse a chat of which the template drops a message or a call. Return the replies that lose reasoning."""
        kept = {number for start, end, number in found if start < end}
        lost: set[int] = set()
        if len(kept) == len(pieces):
            return lost
        tails = {number for _, _, number in found}
        for number, (index, kind) in enumerate(pieces):
            if number in kept or kind == "blank":
                continue
            message = messages[index]
            role, calls = message["role"], message.get("tool_calls")
            if kind in ("name", "argument"):
                names = excerpt(", ".join(call["function"]["name"] for call in calls or ()))
                raise BadRecord(f"the chat template drops some or all of the tool calls {names}", _KEEP_CALLS)
            # Reasoning also goes by other forms: the beginning of a reply, or text beside a call in an earlier turn.
            is_reasoning = kind == "reasoning" or (role == "assistant" and number in tails)
            if not is_reasoning and not (calls and self.dialect.has_text_beside_calls):
                what = "text beside a tool call," if calls else f"{role} message"
                raise BadRecord(
                    f"the chat template drops the {what} {excerpt(message['content'])}",
                    "Move or remove it with a transform, or name a template that keeps it with --chat-template",
                )
            lost.add(index)
        return lost


def _is_empty(reply: Message) -> bool:
    return not (reply["content"].strip() or "tool_calls" in reply or reply.get("function_calls"))


def _lost_reasoning(reply: Message, train_on: str) -> NotWhole:
    by_turn = "If it keeps the last turn's, leave out --train-on everything. " * (train_on == "everything")
    return NotWhole(
        f"the chat template drops the reasoning {excerpt(reply.get('reasoning') or reply['content'])}",
        f"{by_turn}Name a template that keeps it with --chat-template, or train without it: --ignore reasoning",
    )


def _replies_to_train(roles: list[str], train_on: str) -> set[int]:
    if train_on == "each_reply":
        return set(answered_turns(roles)[-1])
    replies = [index for index, role in enumerate(roles) if role == "assistant"]
    return set(replies[-1:] if train_on == "last_reply" else replies)


def _runs(roles: list[str], pieces: list[Piece], found: list[PlacedPiece]) -> list[MessageSpan]:
    """Where each message lies, in the order of the text. A reply with no marked string is listed with the start -1."""
    runs: list[MessageSpan] = []
    seen = set()
    for start, end, number in found:
        index = pieces[number][0]
        if number in seen and roles[index] == "assistant":
            continue  # a call's name recurs in the header of its result
        seen.add(number)
        if runs and runs[-1][2] == index:
            runs[-1] = (runs[-1][0], end, index)
        else:
            runs.append((start, end, index))
    placed = {index for _, _, index in runs}
    if len(placed) == len(roles):
        return runs
    missing = [index for index in reversed(range(len(roles))) if roles[index] == "assistant" and index not in placed]
    complete: list[MessageSpan] = []
    for run in runs:
        while missing and missing[-1] < run[2]:
            complete.append((-1, -1, missing.pop()))
        complete.append(run)
    return complete + [(-1, -1, index) for index in reversed(missing)]


def _trained(replies: list[MessageSpan], trained: set[int], train_on: str, size: int) -> list[Span]:
    if train_on == "everything":
        return subtract([(0, size)], (reply[:2] for reply in replies if reply[2] >= 0 and reply[2] not in trained))
    kept = trained | {-1} if train_on == "replies" else trained  # a template's tags may stand before any reply
    return [(start, end) for start, end, index in replies if start < end and index in kept]
