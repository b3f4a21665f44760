"""What must not reach a key. The values themselves are pinned in tests/golden."""

import msgspec

from prebake import identity
from prebake.readers.jsonl import JsonLines
from prebake.recipe.schema import RowSettings, Source
from prebake.store.manifest import Manifest, TokenizerEntry, encode_manifest


class LaterRowSettings(RowSettings, frozen=True, kw_only=True):
    novelty: int = 0


class LaterSource(Source, frozen=True, kw_only=True):
    novelty: int = 0


def test_a_new_setting_at_its_default_is_in_no_state_key_or_manifest():
    def traces(rows, source):
        tokenizer = TokenizerEntry(name="", folder="", files={}, vocab_size=1, end_id=0, pad_id=0)
        return (
            identity.order_identity("data", "train", None, rows),
            identity.settings_key(source, "tokenizer", None),
            identity.stated(source),
            encode_manifest(Manifest(tokenizer=tokenizer, rows=rows, recipe={}, sources=[])),
        )

    place = {"name": "a", "paths": ("a.jsonl",)}
    today = traces(RowSettings(), Source(**place))
    assert traces(LaterRowSettings(), LaterSource(**place)) == today
    chosen = traces(LaterRowSettings(novelty=1), LaterSource(**place, novelty=1))
    assert all(one != other for one, other in zip(chosen, today, strict=True))


def test_the_name_of_a_parser_class_is_not_in_a_digest():
    class Renamed(JsonLines, frozen=True):
        pass

    assert msgspec.json.encode(Renamed(10, None)) == b'{"type":"JsonLines","max_size":10,"columns":null}'


def test_only_a_users_transform_is_known_by_its_source():
    def key(module, source):
        return identity.transform_key(module, "apply", {module: source})

    assert key("prebake.fms.handlers", b"") == key("prebake.fms.handlers", b"# a comment")
    assert key("cleanup", b"") != key("cleanup", b"# a comment")
