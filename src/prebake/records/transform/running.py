"""Running a user's transform from the very source that its key was made of."""

import builtins
import functools
import importlib
import importlib.abc
import importlib.machinery
import inspect
import itertools
import json
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from prebake import identity, messages
from prebake.errors import BadRecord, PrebakeError, UsageError, printable, suggestion
from prebake.recipe.schema import Source
from prebake.records.columns import CHAT_COLUMNS, ROLES, Record, fold, holds_messages
from prebake.records.spelling import Spelling
from prebake.records.templates import Templates
from prebake.records.transform.code import PRIVATE_PACKAGE, TransformCode, file_of
from prebake.records.values import as_list, is_blank
from prebake.tokenizer.spec import TokenizerSpec

if TYPE_CHECKING:
    from prebake.tokenizer.engine import Engine

_BESIDE_A_CHAT = {*CHAT_COLUMNS, "system_instruction", "systeminstruction", "toolconfig"}
_LOADS = itertools.count()
_MOST_REASONS = 100
_LONGEST_REASON = 200
_MOST_RESULTS = 100_000  # of one record, so that an endless generator is an error and does not fill the memory


class Skip(Exception):
    """Raise it in a transform to drop the record. The `reason` is counted by name in the summary and in `info`.

    >>> def only_english(record):
    ...     if record["language"] != "en":
    ...         raise prebake.Skip("not English")
    ...     return record
    """

    def __init__(self, reason: str = messages.DROPPED) -> None:
        super().__init__(reason)


class TransformTokenizer:
    """What a transform gets for its `tokenizer` parameter. Special tokens are attributes: `eos_token` and so on."""

    bos_token: str | None
    eos_token: str

    def __init__(self, source: Source, spec: TokenizerSpec, engine: "Engine | None") -> None:
        self._source, self._spec, self._engine = source, spec, engine
        self.has_quoted = False  # whether `render` has kept a control token's spelling as text
        self._templates = Templates(replace(source, train_on="everything"), spec, as_written=True)
        self.special_tokens_map = dict(spec.roles)
        named = source.chat_template or "default"
        self.chat_template = spec.templates.get(named, source.chat_template)
        vars(self).update(dict.fromkeys(("bos_token", "pad_token", "unk_token")) | spec.roles)

    @functools.cached_property
    def eos_token_id(self) -> int:
        return next((token.id for token in self._spec.added if token.content == self.eos_token), self._spec.end_id)

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._source, self._spec)

    def _started(self) -> "Engine":
        from prebake.tokenizer.engine import Engine

        self._engine = self._engine or Engine(self._spec, reference_only=True)
        return self._engine

    def ranges(self, text: str) -> Sequence[tuple[int, int]]:
        """The characters that each of a text's own tokens stands for."""
        return self._started().ranges(protected := self.unquoted(text), literal=protected != text)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that `tokenizers` gives."""
        engine, protected = self._started(), self.unquoted(text)
        ids = engine.ids(text) if protected == text else engine.encode([protected], frozenset([0])).ids.tolist()
        return [*self._spec.leading, *ids, *self._spec.own_trailing] if add_special_tokens else ids

    def render(self, messages: Any, tools: Any = None, documents: Any = None) -> str:
        """A chat as the source's chat template writes it. Spellings of control tokens in its messages stay text."""
        from prebake.records.chat.reading import read_messages

        chat = read_messages(messages, tools)._replace(documents=documents)
        template = self._templates.get(bool(tools))
        if self._source.special_tokens != "auto" or not self._spelling.specials.spelled_in("\0".join(chat.strings())):
            return template.render(chat, "everything").text
        self.has_quoted = True
        return self._spelling.specials.quoted(template.render(self._spelling.in_chat(chat), "everything").text)

    def unquoted(self, text: str) -> str:
        """Turn the spellings that `render` has kept as text into the disguises that the engine expects."""
        return self._spelling.specials.unquoted(text) if self.has_quoted else text


class Transform:
    """A source's transform, loaded and bound to its arguments. Calling it gives the records that a record becomes."""

    def __init__(self, code: TransformCode, source: Source, spec: TokenizerSpec, engine: "Engine | None" = None):
        self._code = code
        self._name = source.transform
        self._reasons: set[str] = set()
        self.tokenizer: TransformTokenizer | None = None  # if the function takes one
        own = source.transform in identity.OWN_TRANSFORM_KEYS  # fms configs name the columns that they remove
        self._needed = set() if own else _BESIDE_A_CHAT - set(map(fold, source.ignore))
        function = self._load()
        arguments = dict(source.transform_args)
        try:
            signature = inspect.signature(function)
            if "tokenizer" in signature.parameters and "tokenizer" not in arguments:
                arguments["tokenizer"] = self.tokenizer = TransformTokenizer(source, spec, engine)
            signature.bind({}, **arguments)
        except TypeError as error:
            raise UsageError(
                f"The transform {self._name} cannot be called with a record and its transform_args: {error}.\n"
                "Make its parameters and transform_args agree."
            ) from None
        except ValueError:  # a compiled function may not tell its signature
            pass
        self._function = functools.partial(function, **arguments)

    def _load(self) -> Callable[..., Any]:
        code = self._code
        try:
            if code.pickled:
                return cast("Callable[..., Any]", pickle.loads(code.pickled.pickled))
            module = importlib.import_module(code.module) if code.installed else _PrivateModules(code).load()
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"The transform {self._name} failed on import{self._describe(error)}\nCorrect the transform's code."
            ) from None
        function: Callable[..., Any] | None = getattr(module, code.function, None)
        if not callable(function):
            known = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            hint = suggestion(code.function, known) if known else "Define it there."
            raise UsageError(f'{code.modules[code.module].path} has no function "{code.function}". {hint}')
        return function

    def _describe(self, error: BaseException) -> str:
        code = self._code
        paths = code.pickled.files if code.pickled else [module.path for module in code.modules.values()]
        name_of = file_of if code.pickled else lambda written, _: written.co_filename
        steps = traceback.walk_tb(error.__traceback__)
        frames = [(name_of(frame.f_code, frame.f_globals), line) for frame, line in steps]
        places = [f" at {path}, line {line}" for path, line in frames if path in paths]
        return f"{places[-1] if places else ''}: {type(error).__name__}: {error}"

    def __call__(self, record: Record) -> list[Record]:
        """The records that this one becomes. Raises Skip if there is none, and BadRecord if the transform fails."""
        try:
            result = self._function(given := dict(record))
            if isinstance(result, Iterator):
                result = list(itertools.islice(result, _MOST_RESULTS + 1))
        except Skip as skip:
            raise Skip(self._counted(str(skip))) from None
        except (BadRecord, PrebakeError):
            raise
        except (Exception, SystemExit) as error:
            raise BadRecord(f"the transform failed{self._describe(error)}", "Correct the transform") from None
        if isinstance(result, dict):
            return [self._whole(result, given)]
        results = result if isinstance(result, list | tuple) else [] if result is None else [result]
        if not results:
            raise Skip
        if not all(isinstance(each, Mapping) for each in results):
            raise BadRecord(
                f"the transform {self._name} returned a {type(result).__name__}",
                "Return a dict, or None to drop the record",
            )
        if len(results) > _MOST_RESULTS:
            raise BadRecord(f"the transform made more than {_MOST_RESULTS:,} records of this one", "Divide the record")
        return [self._whole(dict(each), given) for each in results]

    def _whole(self, result: Record, given: Record) -> Record:
        """Refuse a chat that has lost its tools or the like, as when the function was written for `Dataset.map`."""
        for name in given.keys() - result.keys():
            if fold(name) in self._needed and _is_lost(given[name], result):
                raise UsageError(
                    f'The transform {self._name} returns a chat without its record\'s "{printable(name)}". Unlike '
                    "Dataset.map, prebake keeps only what a transform returns.\n"
                    f'Return {{**record, "messages": ...}} to keep it, or else pass --ignore {printable(name)}.'
                )
        return result

    def _counted(self, reason: str) -> str:
        """A reason to skip as one short printable line. Refuses a transform that gives too many different ones."""
        reason = printable(" ".join(reason.splitlines()))[:_LONGEST_REASON] or messages.DROPPED
        self._reasons.add(reason)
        if len(self._reasons) > _MOST_REASONS:
            raise UsageError(
                f'The transform {self._name} has given over {_MOST_REASONS} reasons to Skip, such as "{reason}".\n'
                "Each reason is counted by name, so leave the record's own values out of it."
            )
        return reason


def _is_lost(value: Any, result: Record) -> bool:
    """Whether a transform's result is a chat that holds this value nowhere, not even under another name."""
    if is_blank(value) or not any(holds_messages(as_list(each)) for each in result.values()):
        return False
    longest = max(_texts(value if (listed := as_list(value)) is None else listed), key=len, default="").strip()
    spellings = longest, json.dumps(longest)[1:-1], json.dumps(longest, ensure_ascii=False)[1:-1]
    return not any(spelling in text for text in _texts(result) for spelling in spellings)


def _texts(value: Any) -> Iterator[str]:
    """The strings inside a value, but for those of replies and tools' results, which only mention a tool."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        role = ROLES.get(str(value.get("role") or value.get("from")).lower())
        if role not in ("assistant", "tool"):
            yield from _texts(list(value.values()))


class _PrivateModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the collected modules under a package name that nothing else has, so none is ever stale."""

    def __init__(self, code: TransformCode) -> None:
        self._code = code
        self._package = f"{PRIVATE_PACKAGE}{next(_LOADS)}"

    def load(self) -> ModuleType:
        sys.meta_path.insert(0, self)  # it stays, for imports inside functions
        return importlib.import_module(f"{self._package}.{self._code.module}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, own = name.partition(".")
        module = self._code.modules.get(own)
        if package != self._package or (own and module is None):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=module is None or module.is_package)
        if module and module.is_package:  # for its compiled extensions
            spec.submodule_search_locations = [os.path.dirname(module.path)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if collected := self._code.modules.get(module.__name__.partition(".")[2]):
            vars(module).update(__file__=collected.path, __builtins__={**vars(builtins), "__import__": self._import})
            exec(compile(collected.source, collected.path, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._code.modules:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]
