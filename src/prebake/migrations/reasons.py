"""The reasons for skips that formats 1 and 2 stored in other words than today's."""

from msgspec.structs import replace

from prebake import messages
from prebake.store.manifest import Manifest

TODAYS_WORDS = {"in neither split": messages.UNUSED}


def reworded(manifest: Manifest) -> Manifest:
    """A manifest of any format, with its skips in today's words."""
    sources = [
        replace(source, skips={TODAYS_WORDS.get(reason, reason): count for reason, count in source.skips.items()})
        for source in manifest.sources
    ]
    return replace(manifest, sources=sources)
