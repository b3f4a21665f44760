"""How a template without generation tags opens and ends a reply, learned from made-up chats."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from prebake.records.chat.dialect import AGAIN, ANSWER, QUESTION, RESULT, RULE, TOOLS, VALUE, Dialect, probing_call, say
from prebake.records.chat.messages import Message
from prebake.tokenizer.specials import any_of

# Stands in for the added tokens where a template is used with a tokenizer that lacks them.
_LOOKS_LIKE_TOKEN = r"<[^<>\s]+>|\[/?[A-Z_]+\]|\[\|\w+\|\]"

_QUESTION, _ANSWER, _AGAIN = say("user", QUESTION), say("assistant", ANSWER), say("user", AGAIN)
_RESULT = say("tool", RESULT)


class Header(NamedTuple):
    text: str  # stands before every reply
    prompt: str  # the rest of the generation prompt, such as "<think>\n", which only some replies have


class Turns(NamedTuple):
    headers: dict[str, Header]  # by the role of the message before the reply
    endings: list[str]  # of a reply; none if the template does not end one
    call_endings: list[str]  # of a reply that calls tools, besides those
    # Where no token ends a reply, as under GLM: the token that opens the next turn in its place, by that turn's role.
    openers: dict[str, str]


def learn_turns(dialect: Dialect, special: Sequence[str], stop: Sequence[str]) -> Turns:
    prober = _Prober(dialect, special, stop)
    histories = {"user": [_QUESTION], "system": [say("system", RULE)]}
    if dialect.has_calls:
        histories["tool"] = [_QUESTION, probing_call(), _RESULT]
    headers = {role: header for role, history in histories.items() if (header := prober.header(history))}
    opening = headers["user"].text if "user" in headers else ""
    endings, call_endings = prober.endings(opening), prober.call_endings(opening) if dialect.has_calls else []
    return Turns(headers, endings, call_endings, {} if endings else prober.openers(opening))


def lacking_tokens(dialect: Dialect, endings: Sequence[str], known: Sequence[str]) -> list[str]:
    """The tags around a turn that are no `known` tokens. Empty if a known token ends the last reply."""
    if not endings or endings[0].endswith(tuple(known)):
        return []
    text = dialect.probe([_QUESTION, _ANSWER, _AGAIN, _ANSWER]).replace("<think>", "").replace("</think>", "")
    found = dict.fromkeys(re.findall(_LOOKS_LIKE_TOKEN, "".join([text, *endings])))
    return [token for token in found if token not in known]


class _Prober:
    """Renders made-up chats, and reads off what the template writes around their replies."""

    def __init__(self, dialect: Dialect, special: Sequence[str], stop: Sequence[str]) -> None:
        self._dialect = dialect
        self._stop = stop
        self._special = [token for token in (*special, *stop) if token.strip()]

    def _after(self, word: str, messages: list[Message], until: str = "", prompt: bool = False) -> str:
        """The template's own text from the last `word` up to `until` or the end; empty if either is missing."""
        # Tool definitions may follow a system prompt or a question, where they would hide the header.
        tools = TOOLS if word in (VALUE, RESULT) else None
        _, found, text = self._dialect.probe(messages, tools, prompt).rpartition(word)
        if until:
            text, found, _ = text.partition(until) if found else ("", "", "")
        return text if found else ""

    def _tokens(self, text: str) -> list[re.Match[str]]:
        present = any_of(token for token in self._special if token in text)
        return list(re.finditer(f"{present}|{_LOOKS_LIKE_TOKEN}", text))

    def _shared(self, first: str, *others: str) -> str:
        """The common beginning, which never ends inside a token."""
        size = len(list(takewhile(lambda column: len(set(column)) == 1, zip(first, *others, strict=False))))
        cut_tokens = (token.start() for token in self._tokens(first) if token.start() < size < token.end())
        return first[: next(cut_tokens, size)]

    def header(self, history: list[Message]) -> Header | None:
        word = history[-1]["content"]
        as_last = self._after(word, [*history, _ANSWER], ANSWER)
        if not as_last:
            return None
        leads = [as_last, self._after(word, [*history, _ANSWER, _AGAIN, say("assistant", "Yes")], ANSWER)]
        leads.append(self._after(word, [*history, _ANSWER | {"reasoning": "Hm"}], ANSWER))
        if self._dialect.has_calls:
            leads.append(self._after(word, [*history, probing_call({"key": ANSWER})], ANSWER))
        lead = self._shared(*filter(None, leads))
        prompted, closed = self._after(word, history, prompt=True), self._after(word, history)
        # The model writes whatever follows the generation prompt. Without one that fits the replies, or if it lacks
        # only a newline, the header is all that the replies share.
        supplied = self._shared(lead, prompted)
        rest = lead[len(supplied) :]
        has_prompt = prompted != closed or not lead.removeprefix(closed).strip()
        if has_prompt and rest.strip("\n") and (supplied.rstrip() == prompted.rstrip() or "think" in rest):
            lead = supplied
        # Whether a reply thinks is up to the reply, even if all of the made-up ones open with the tag.
        lead = lead.removesuffix("<think>")
        # What closes the message before is no part of the header, unless there is nothing else, as with [/INST].
        start = len(self._shared(lead, closed))
        if not lead[start:].strip():
            starts = [token.start() for token in self._tokens(lead)] or [0]
            start = starts[-1] if history[-1] is _RESULT else starts[:2][-1]
        prompt = prompted[len(lead) :] if prompted.startswith(lead) else ""
        return Header(lead[start:], prompt) if lead[start:].strip() else None

    def endings(self, header: str) -> list[str]:
        last = self._tail(ANSWER, [_QUESTION, _ANSWER], header)
        earlier = self._after(ANSWER, [_QUESTION, _ANSWER, _AGAIN, say("assistant", "Yes")], AGAIN)
        if ending := self._ending(self._shared(last, earlier or last)):
            return [ending]
        # The last reply ends differently. A lone token after an earlier one only opens the next turn.
        ending, tokens = self._ending(last), self._tokens(earlier)
        if ending and tokens and (len(tokens) > 1 or tokens[0][0] in self._stop):
            return [ending, tokens[0][0]]
        return []

    def call_endings(self, header: str) -> list[str]:
        endings = []
        for count in (1, 2):
            chat = [_QUESTION, probing_call(count=count)]
            last, answered = self._tail(VALUE, chat, header), self._after(VALUE, [*chat, _RESULT], RESULT)
            endings.append(self._ending(self._shared(last, answered or last)))
        return [ending for ending in endings if ending]

    def openers(self, header: str) -> dict[str, str]:
        """The token that opens the turn after a reply, by that turn's role, with the whitespace before it."""
        if self._tokens(self._after(ANSWER, [_QUESTION, _ANSWER])):
            return {}
        cases = [(ANSWER, _ANSWER, _AGAIN), (ANSWER, _ANSWER, say("system", RULE))]
        if self._dialect.has_calls:
            cases.append((VALUE, probing_call(), _RESULT))
        openers = {}
        for word, reply, following in cases:
            continued = self._after(word, [_QUESTION, reply, following], following["content"])
            added = continued.removeprefix(self._after(word, [_QUESTION, reply]))
            tokens = self._tokens(added)
            # A token that also opens a reply does not tell the model to stop.
            if tokens and not added[: tokens[0].start()].strip() and tokens[0][0] not in header:
                openers[following["role"]] = added[: tokens[0].end()]
        return openers if "user" in openers else {}

    def _tail(self, word: str, messages: list[Message], header: str) -> str:
        """What follows the last reply. Some templates add the generation prompt unasked."""
        tail = self._after(word, messages)
        return tail.partition(header.strip())[0] if header else tail

    def _ending(self, tail: str) -> str:
        """The last stop token, or else the last token, with the tokens directly before it."""
        tokens = self._tokens(tail)
        if not tokens:
            return ""
        final = next((token for token in reversed(tokens) if token[0] in self._stop), tokens[-1])
        start = final.start()
        for token in reversed(tokens):
            if token.end() <= start and not tail[token.end() : start].strip():
                start = token.start()
        return tail[start : final.end()]
