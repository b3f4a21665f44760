import functools
import itertools
import types

from prebake.recipe.schema import Source
from prebake.records.encoder import Encoder
from prebake.records.masks import Masker
from prebake.records.recognition import recognise
from prebake.records.transform.code import collect_transform
from prebake.tokenizer.decoding import marked_pieces
from prebake.tokenizer.engine import Engine
from prebake.tokenizer.spec import load_tokenizer
from tests.support import GPT2


@functools.cache
def engine(name=GPT2):
    return Engine(load_tokenizer(name))


@functools.cache
def masker(name):
    """Each encoder would otherwise read the whole vocabulary again."""
    return Masker(engine(name))


def source(**settings):
    return Source(name="data", paths=("data.jsonl",), **settings)


def encode(records, tokenizer=GPT2, folder=".", **settings):
    given = source(**settings)
    code = collect_transform(given, str(folder))
    found, _ = recognise(given, records, engine(tokenizer).spec, code)
    encoder = Encoder(engine(tokenizer), found, code)
    encoder._masker = masker(tokenizer)
    return flattened(*encoder.encode(records))


def flattened(documents, tally):
    return types.SimpleNamespace(**vars(documents), **vars(tally))


def ids(encoded):
    return [encoded.tokens[start:stop].tolist() for start, stop in itertools.pairwise(encoded.offsets)]


def shown(encoded, tokenizer=GPT2):
    """Each document as text, with brackets around what is trained unless all of it is."""
    documents = []
    for start, stop in itertools.pairwise(encoded.offsets):
        mask = None if encoded.mask is None else encoded.mask[start:stop]
        pieces = marked_pieces(engine(tokenizer).spec.files["tokenizer.json"], encoded.tokens[start:stop], mask)
        documents.append("".join(f"⟦{text}⟧" if trained and mask is not None else text for text, trained in pieces))
    return documents
