"""The hash of a document's prompt, which decides its split.

A stream has only this hash to keep copies of held-out documents out. So it leaves out of a prompt what common
tokenizers do not tell apart. For one that loses more (`TokenizerSpec.is_lossy`), see builder/holding_out.py.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prebake import identity
from prebake.records.kinds.drafts import Draft
from prebake.tokenizer.engine import Engine
from prebake.tokenizer.reference import mend
from prebake.tokenizer.spec import MARKED_SPACE
from prebake.tokenizer.specials import any_of, holding_any


def prompt_lots(drafts: Sequence[Draft], engine: Engine) -> NDArray[np.uint64]:
    spec, disguises = engine.spec, engine.specials.disguises
    prompts = [draft.prompt or draft.text.strip() for draft in drafts]
    characters = {MARKED_SPACE: " "} | dict.fromkeys(spec.lacking, "")
    # A document gets its frame whether or not it spells it, and some tokens swallow the whitespace beside them.
    frame = {*spec.leading, *spec.trailing}
    tokens = [token.content for token in spec.added if token.id in frame or token.lstrip or token.rstrip]
    tokens += [disguises[token] for token in tokens if token in disguises]  # Llama 2 may read a bare one as text too
    pattern, table = re.compile(any_of(tokens)), str.maketrans(characters)
    opened = holding_any(prompts, {token[0] for token in tokens})
    for number in holding_any(prompts, characters) | {number for number in opened if pattern.search(prompts[number])}:
        prompts[number] = " ".join(filter(None, map(str.strip, pattern.split(prompts[number].translate(table)))))
    return np.fromiter(map(_lot, prompts), np.uint64, len(prompts))


def _lot(prompt: str) -> int:
    try:
        return identity.split_lot(unicodedata.normalize("NFC", prompt).encode())
    except UnicodeEncodeError:
        return _lot(mend(prompt)[0])
