"""What must not reach a key."""

import msgspec

from prebake import identity
from prebake.readers.jsonl import JsonLines
from prebake.recipe.schema import RowSettings, Source


class LaterSource(Source, frozen=True, kw_only=True):
    novelty: int = 0


def test_a_new_setting_at_its_default_renames_no_shard():
    def key(source):
        return identity.settings_key(source, "tokenizer", None)

    place = {"name": "a", "paths": ("a.jsonl",)}
    assert key(Source(**place)) == key(LaterSource(**place)) != key(LaterSource(**place, novelty=1))


def test_a_manifest_states_every_row_setting():
    assert list(identity.stated(RowSettings())) == list(RowSettings.__struct_fields__)


def test_the_name_of_a_parser_class_is_not_in_a_digest():
    class Renamed(JsonLines, frozen=True):
        pass

    assert msgspec.json.encode(Renamed(10, None)) == b'{"type":"JsonLines","max_size":10,"columns":null}'


def test_only_a_users_transform_is_known_by_its_source():
    def key(module, source):
        return identity.transform_key(module, "apply", {module: source})

    assert key("prebake.fms.handlers", b"") == key("prebake.fms.handlers", b"# a comment")
    assert key("cleanup", b"") != key("cleanup", b"# a comment")
