"""A transform that undoes WikiText's spacing: `a 1 @,@ 000 @-@ ton ship ( 1912 ) .` -> `a 1,000-ton ship (1912).`

prebake prepare wiki.train.parquet --transform examples/wikitext.py:restore --tokenizer openai-community/gpt2 -o out
"""

import re

RULES = [
    (r" @([-,.])@ ", r"\1"),
    (r" (n't|'s|'re|'ve|'m|'ll|'d|'t)\b", r"\1"),
    (r" ([,.;:!?%)\]])(?=\s|$)", r"\1"),
    (r"([(\[$£]) ", r"\1"),
    (r'" ([^"\n]*?) "', r'"\1"'),
    (r"(?<==) (?==)", ""),  # "= = History = =" is a heading
    (r"(?m)^ +| +$", ""),
]


def restore(record, column="text"):
    text = record[column] or ""
    for pattern, replacement in RULES:
        text = re.sub(pattern, replacement, text)
    return {**record, column: text}
