import functools
import itertools

from prebake import encoding
from prebake.recipe.schema import Source
from tests.support import GPT2


@functools.cache
def engine(name=GPT2):
    return encoding.Engine(encoding.load_tokenizer(name))


def source(**settings):
    return Source(name="data", paths=("data.jsonl",), **settings)


def encode(records, tokenizer=GPT2, folder=".", **settings):
    given = source(**settings)
    code = encoding.collect_transform(given, str(folder))
    found = encoding.recognise(given, records, engine(tokenizer).spec, code)
    return encoding.Encoder(engine(tokenizer), found, code).encode(records)


def ids(encoded):
    return [encoded.tokens[start:stop].tolist() for start, stop in itertools.pairwise(encoded.offsets)]


def shown(encoded, tokenizer=GPT2):
    """Each document as text, with brackets around what is trained unless all of it is."""
    documents = []
    for start, stop in itertools.pairwise(encoded.offsets):
        mask = None if encoded.mask is None else encoded.mask[start:stop]
        pieces = encoding.marked_pieces(
            engine(tokenizer).spec.files["tokenizer.json"], encoded.tokens[start:stop], mask
        )
        documents.append("".join(f"⟦{text}⟧" if trained and mask is not None else text for text, trained in pieces))
    return documents
