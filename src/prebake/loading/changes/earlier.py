"""Find the data that a state was saved on among a dataset's versions, and say how today's differs from it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from prebake import files, identity
from prebake.errors import StorageError
from prebake.images import PROCESSOR
from prebake.loading.changes.additions import Additions
from prebake.loading.changes.saved import Refusal, State, reading_settings, weighted_names
from prebake.store.folder import Folder
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, version_of
from prebake.store.tokenizer import read_tokenizer
from prebake.store.versions import earlier_versions, read_version
from prebake.tokenizer.spec import vocabulary_of

_NAMED_FILES = 5
_SELECTING = ("name", "weight", "paths", "dataset", "config", "split", "revision", "id")


class Fingerprints:
    """Gives the fingerprint of any selection of sources, and goes through each source's shards only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], tuple[SourceEntry, msgspec.Raw]] = {}  # holds a source, so its id stays

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprints, ()

    def of(self, sources: Iterable[SourceEntry], former: bool = False) -> str:
        """The fingerprint of these sources. With `former`, their shards are named as release 0.1 named them."""
        return identity.data_fingerprint((s.name, s.fine_tuning, self._checksums(s, former)) for s in sources)

    def match(self, sources: Sequence[SourceEntry], fingerprint: Any) -> bool:
        return any(self.of(sources, former) == fingerprint for former in (False, True))

    def _checksums(self, source: SourceEntry, former: bool) -> Any:
        if (key := (id(source), former)) not in self._known:
            checksums = [shard.content for shard in source.shards]
            self._known[key] = source, msgspec.Raw(identity.canonical(checksums))
        return self._known[key][1]


class SavedData(NamedTuple):
    """Sources as they were when a state was saved, and the manifest that holds them."""

    sources: list[SourceEntry]
    manifest: Manifest | None  # None if they are among the sources that are being read


class Earlier:
    """Finds earlier data by its fingerprint: in `own`, the sources being read, or else in the folder's versions."""

    def __init__(
        self, folder: Folder, tokenizer: TokenizerEntry, own: Sequence[SourceEntry], fingerprints: Fingerprints
    ) -> None:
        self._folder, self._tokenizer, self._own, self.fingerprints = folder, tokenizer, own, fingerprints
        self._read: dict[str | None, Manifest] = {}  # by version; None is the present one
        self._growths: dict[str, str] = {}

    def data(self, state: State) -> SavedData:
        """The sources that a state's rows were read from."""
        for sources, manifest in self._candidates():
            if selection := self._selection(sources, state):
                return SavedData(selection, manifest)
        raise Refusal(
            "the data is not the same (its documents, its tokenizer or its sources have changed), and no version in "
            f"{files.display(self._folder.url)} has the data that the state was saved on",
            "If prebake clean removed it, or it lay in another folder, prepare the earlier recipe here and then the "
            "present one again. Or, if a source is gone from the recipe, put it back with a weight of 0.",
        )

    def source(self, name: str, fingerprint: str) -> SavedData:
        """One source as it was when it had this fingerprint."""
        for sources, manifest in self._candidates():
            for source in sources:
                if source.name == name and self.fingerprints.of([source]) == fingerprint:
                    return SavedData([source], manifest)
        raise Refusal(
            f'source "{name}" is in a pass over an earlier version, which {files.display(self._folder.url)} no longer '
            "has",
            "Prepare the earlier recipe here and then the present one again, and keep versions with prebake clean "
            "--keep until a run has ended its pass over them.",
        )

    def version_for(self, state: State) -> str | None:
        """The version that holds a state's data and is most like it otherwise, unless that is the one being read."""

        def likeness(manifest: Manifest) -> tuple[bool, ...]:
            weights = {source.name: source.weight for source in manifest.sources if source.weight is not None}
            return (
                (weights or None) == state.weights,
                self.fingerprints.match(manifest.sources, state.order.get("data")),
                reading_settings(manifest.rows) == reading_settings(state.settings),
            )

        holders = [manifest for manifest in self._manifests() if self._selection(manifest.sources, state)]
        best = max(holders, key=likeness, default=None)
        if best is None or (best is self._read.get(None) and all(self._holds(best, own) for own in self._own)):
            return None
        return version_of(best)

    def check_tokenizer(self, found: SavedData) -> None:
        """Refuse a tokenizer in which an earlier id stands for another token. It may have gained tokens."""
        former = found.manifest.tokenizer if found.manifest else self._tokenizer
        if former.files.get("tokenizer.json") == self._tokenizer.files.get("tokenizer.json"):
            return
        old, new = (vocabulary_of(read_tokenizer(self._folder.url, entry)) for entry in (former, self._tokenizer))
        if not old.items() <= new.items():
            named = f" (it was {former.name} and is now {self._tokenizer.name})" * (former.name != self._tokenizer.name)
            raise Refusal(f"the tokenizer is another{named}, so its ids mean other text")

    def growth(self, found: SavedData, old: SourceEntry, new: SourceEntry) -> str:
        """What a source has gained, in words. If it has changed in any other way, that is refused."""
        if (key := self.fingerprints.of([old, new])) not in self._growths:
            self._growths[key] = self._growth(found, old, new)
        return self._growths[key]

    def _growth(self, found: SavedData, old: SourceEntry, new: SourceEntry) -> str:
        additions, name = Additions(self._folder, old, new), f'source "{new.name}"'
        if additions.gone and (settings := list(self._other_settings(found.manifest, new))):
            raise Refusal(f"{name} has other documents, since {', '.join(settings)}")
        if losses := additions.losses():
            ways = zip(losses, ("edited", "removed"), strict=True)
            how = " and ".join(f"{_listed(some)} {'was' if len(some) == 1 else 'were'} {w}" for some, w in ways if some)
            raise Refusal(
                f"in {name}, {how or 'files were edited or removed'}, so what has been read can no longer be told",
                "With the files restored, and any new records in new files, allow_changes=True goes on.",
            )
        gains = []
        if count := additions.added_documents:
            named = additions.added_files()
            gains.append(f"has {count:,} new documents" + (f", in {_listed(named)}" if named else ""))
        if additions.drops_differ:
            gains.append("drops other documents, from the next pass on (the present pass still holds them)")
        if additions.corrected:
            gains.append(f"has {additions.corrected:,} shards that this release corrects, from the next pass on")
        return f"{name} {', and '.join(gains) or 'has the same train documents in other shards'}"

    def _other_settings(self, former: Manifest | None, source: SourceEntry) -> Iterator[str]:
        manifests = (manifest for manifest in self._manifests() if self._holds(manifest, source))
        if not (former and (present := next(manifests, None))):
            return
        changed = {name for name, _ in former.tokenizer.files.items() ^ present.tokenizer.files.items()}
        if PROCESSOR in changed and any(shard.images for shard in source.shards):
            yield "the image processor's settings have changed"
        if changed - {PROCESSOR}:
            yield "the tokenizer's special tokens or template have changed"
        old, new = (_written(manifest, source.name) for manifest in (former, present))
        for key in {**old, **new}:
            if key not in _SELECTING and old.get(key) != new.get(key):
                yield f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"

    def _holds(self, manifest: Manifest, source: SourceEntry) -> bool:
        namesakes = [other for other in manifest.sources if other.name == source.name]
        return self.fingerprints.of(namesakes) == self.fingerprints.of([source])

    def _selection(self, sources: list[SourceEntry], state: State) -> list[SourceEntry] | None:
        if names := weighted_names(state.weights, state.settings.stages):
            selections = [[source for source in sources if source.name in names]]
        else:  # the state does not name them: all, all before those that were appended, or one alone
            selections = [sources[:stop] for stop in range(len(sources), 1, -1)] + [[one] for one in sources]
        # Each way of naming takes a pass over the list of shards, so the rare one comes last.
        named = ((some, self.fingerprints.of(some, former)) for former in (False, True) for some in selections)
        return next((some for some, fingerprint in named if fingerprint == state.order.get("data")), None)

    def _candidates(self) -> Iterator[tuple[list[SourceEntry], Manifest | None]]:
        yield list(self._own), None
        yield from ((manifest.sources, manifest) for manifest in self._manifests())

    def _manifests(self) -> Iterator[Manifest]:
        for version in (None, *earlier_versions(self._folder.url)):
            if version not in self._read:
                with suppress(StorageError):  # one that is damaged may not be the one that is wanted
                    self._read[version] = read_version(self._folder.url, version)
            if version in self._read:
                yield self._read[version]


def _written(manifest: Manifest, name: str) -> dict[str, Any]:
    sources = (source for source in manifest.recipe.get("sources", ()) if source.get("name") == name)
    return {"unit_size": manifest.recipe.get("unit_size"), **next(sources, {})}


def _listed(urls: Sequence[str]) -> str:
    more = f" and {len(urls) - _NAMED_FILES:,} more files" if len(urls) > _NAMED_FILES else ""
    return ", ".join(map(files.display, urls[:_NAMED_FILES])) + more
