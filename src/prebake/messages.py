"""The reasons by which skips and notes are counted, and the advice that goes with them."""

import re
from collections.abc import Mapping

# Skips: why a record became no document. `{}` stands for a value.
BAD_RECORD = "bad record"
CONTAMINATED = "holds an item of {}"
DUPLICATE = "duplicate"
HELD_OUT = "matches a held-out document"
HELD_OUT_TOO_LATE = "held out, but matches a train document"
NEAR_DUPLICATE = "near duplicate"
DROPPED = "dropped by the transform"
EMPTY = "empty"
EMPTY_COMPLETION = "empty completion"
EMPTY_HERE = 'empty, with text in "{}"'  # these count toward max_bad_records
EQUAL_BEFORE_CUT = "equal sides in the first {:,} tokens"
EQUAL_RANKS = "no reply is ranked above another"
EQUAL_SIDES = "equal sides"
NO_MARKER = "no response marker"
NO_REPLY = "no reply"
NOTHING_TRAINED = "nothing to train"
NOTHING_TRAINED_BEFORE_CUT = "nothing to train in the first {:,} tokens"
TOO_FEW_TOKENS = "fewer than {:,} tokens"
TOO_MANY_TOKENS = "more than {:,} tokens"
TOO_LONG = "{} longer than {:,}"
UNUSED = "in neither split, by the train and validation shares"

# Notes: what else was changed, or is worth a warning.
CODE_FENCE = "closing code fence ignored"
CUT = "cut to {:,} tokens"
KEPT_AS_TEXT = "spells a control token, which stays text"
DIVIDED = "chat divided into a document for each turn"
LACKING = "has characters that the vocabulary lacks"
LOST_REASONING = "reasoning dropped by the chat template"
LOST_TOOLS = "tool definitions dropped by the chat template"
NO_END = "last reply trained without an end token"
NO_END_TOKEN = "end of turn tokenized as plain text"
PADDING = "padding tokens dropped"
REPEATED_HEADER = "repeated header ignored"
SPELLED = "spells a special token"  # which counts as that token. Earlier releases hashed this count with their shards
SURROGATES = "lone surrogates replaced"
TITLE_ROW = "title row ignored"
UNENDED_IDS = "a document of ids lacks the end token"
EMPTY_REPLY = "empty reply not trained"
LOST_DOCUMENTS = '"documents" dropped by the chat template'
SEAM_IN_A_WORD = "prompt and completion meet inside a word"
UNDEFINED_TOOL = "a reply calls a tool that is not defined"
UNPACKED = "packed record divided into its examples"
UNREAD_KEY = "the key {} of a message is not read"
UNREAD_VARIABLE = "the record's template variable {} is not read"
UNTRAINED_EXAMPLE = "packed example with nothing to train dropped"
WITHOUT_TEMPLATE = "prompt and completion joined without the tokenizer's chat template"
# Of pairs and of feedback.
CHOSEN_LONGER = "the chosen side is longer"
CHOSEN_NOT_LONGER = "the chosen side is not longer"
DESIRABLE = "labelled true"
EMPTY_QUESTION = "a reply follows an empty question"
UNDESIRABLE = "labelled false"
JUDGED_WITHOUT_TEMPLATE = "prompt and replies joined without the tokenizer's chat template"
WHOLE_TEXTS = "the sides are whole texts, used without the tokenizer's chat template"
QUOTED_PROMPT = "both replies begin with their question"
REPEATED_PROMPT = "both sides repeat the prompt, which is used once"
OTHER_PROMPTS = "the sides of a pair differ before their replies"

FOLLOWS_RECORD = "held out or trained with the first document of its record"
ENDS_ANYWHERE = "held out or trained by a prompt whose end its ids do not show"
# A build plans what to read first from a source's first records. Unless that is all that is held out, these notes
# show later records of another sort, and streams stop at a unit that has one.
UNFORESEEN = {
    FOLLOWS_RECORD: "a record that gives several documents, which are held out together",
    ENDS_ANYWHERE: "plain prompts among its chats, or masks among its ready ids",
}

# These notes give the shares in `info`, or what a stream must know, and are nothing to tell the user of.
STATISTICS = (CHOSEN_LONGER, CHOSEN_NOT_LONGER, DESIRABLE, UNDESIRABLE, *UNFORESEEN)

IMAGES_NEED = (
    "Video and audio are not supported. Images need a vision model's name or processor as the tokenizer, and "
    "--images COLUMN if few records have any."
)

NO_ORIGINS = (
    "This dataset was prepared before origins were stored, so its documents do not name their records.\n"
    "Run the same prebake prepare again to add them. That changes no row, and saved states still resume."
)
# The notes that are warned of, and what to do about each. This follows the words and the count of the note.
ADVICE = {
    LOST_DOCUMENTS: "The model does not see them. Use a chat_template that renders a list of documents, or put them "
    "into a message with a transform.",
    UNREAD_KEY: "Neither prebake nor the chat template uses it. If it matters, put it into the content or the weight "
    "with a transform; if not, pass --ignore {0}.",
    UNREAD_VARIABLE: "The chat template does not take it from a record. Check that this is the template meant, "
    "or pass --ignore {0}.",
    UNDEFINED_TOOL: 'The model learns to call tools that it was not told of. Give their definitions in "tools".',
    QUOTED_PROMPT: "They are trained as written. If the replies only repeat it by mistake, cut it off in a transform.",
    JUDGED_WITHOUT_TEMPLATE: "A chat model expects that template: pass --chat-template default to use it. To keep "
    "plain text, lay the prompt out with a template, as in --prompt '{{{{ prompt }}}}'.",
    WHOLE_TEXTS: "A chat model expects its template. For transcripts with Human: and Assistant:, pass --chat-template "
    "default. For other text, give each side as a list of messages, with a transform.",
    EMPTY_QUESTION: "These records are kept, and teach the model replies that nothing asked for. Check the "
    "prompt's column, or drop them in a transform.",
    OTHER_PROMPTS: "Each reply is trained after its own prompt, which DPO does not expect. Check these records.",
    WITHOUT_TEMPLATE: "A chat model expects that template: to make chats of the records, pass --kind alpaca. To keep "
    "them as plain text, lay the prompt out with a template, as in --prompt '{{{{ prompt }}}}'.",
    CUT: "Raise truncate, or leave it out, to keep these documents whole.",
    LACKING: "They become the unknown token, or are left out. Check that the tokenizer suits this text.",
    LOST_TOOLS: "The model does not see them. To train with them, use a chat_template that renders tools.",
    NO_END: "A model does not learn from these where to stop. Check the template's generation tags, or the markers.",
    UNENDED_IDS: "It is stored as given. If most do, check that this tokenizer and its end_token made the ids.",
    NO_END_TOKEN: "These chats train no token that a model could stop at. Use the template's own tokenizer, or pass "
    "its end of turn to --add-special-tokens.",
}


def by_reason(counts: Mapping[str, int]) -> str:
    """Counts of skips or notes as a phrase, the largest first."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{count:,} ({reason})" for reason, count in ordered)


def advice_on(reason: str) -> str:
    """What to do about a note, or nothing if it deserves no warning. Its values fill the `{}` of the advice."""
    for known, advice in ADVICE.items():
        if match := _match(known, reason):
            return advice.format(*match.groups())
    return ""


def is_empty_here(reason: str) -> bool:
    """Whether this is the skip of a record whose text stands in another column than the source's."""
    return _match(EMPTY_HERE, reason) is not None


def with_other_names(reason: str) -> str:
    """One note for all the notes that differ from this one only in the name that they hold."""
    return next(
        (known.format("(one of many)") for known in (UNREAD_KEY, UNREAD_VARIABLE) if _match(known, reason)), reason
    )


def note_warnings(source: str, notes: Mapping[str, int]) -> list[str]:
    """A warning for each of a source's notes that has advice."""
    return [
        f'Source "{source}": {reason} ({"once" if count == 1 else f"{count:,} times"}). {advice}'
        for reason, count in sorted(notes.items())
        if count and (advice := advice_on(reason))
    ]


def _match(known: str, reason: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, re.split(r"\{[^}]*\}", known))), reason, re.DOTALL)
