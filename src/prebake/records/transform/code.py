"""Finding a transform's source, and that of the local modules it imports, without running any of it."""

import ast
import importlib.util
import os
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec

from prebake import files, identity
from prebake.errors import UsageError
from prebake.recipe.schema import PickledFunction, Source

_LIBRARIES = {Path(sysconfig.get_path(place)) for place in ("stdlib", "purelib", "platlib")}
_LIBRARY_NAMES = ("site-packages", "dist-packages")
PRIVATE_PACKAGE = "_prebake_transform_"  # with a number, the package that collected modules are imported under
FUNCTION = "{} (a function)"  # what a recipe holds as its transform, when that was given as a function


class Module(msgspec.Struct, frozen=True):
    path: str
    source: bytes
    is_package: bool


class TransformCode(msgspec.Struct, frozen=True):
    key: str
    module: str
    function: str
    modules: dict[str, Module]
    installed: bool  # part of a library: imported as usual, since a second copy of a library would misbehave
    pickled: PickledFunction | None = None  # in place of the modules, if the transform was given as a function


def collect_transform(source: Source, folder: str, function: PickledFunction | None = None) -> TransformCode | None:
    """A source's transform, with a key that changes when its code or its data files do."""
    if not source.transform:
        if given := next((name for name in ("transform_args", "transform_files") if getattr(source, name)), None):
            raise UsageError(f'Source "{source.name}" has {given} but no transform. Name one, or remove them.')
        return None
    if function:
        code = TransformCode(function.key, "", function.name, {}, False, function)
    else:
        code = _named_transform(source.transform, folder)
    contents = [key for path in source.transform_files for key in _content_keys(path)]
    return msgspec.structs.replace(code, key=identity.watching_key(code.key, contents))


def file_of(code: CodeType, names: Mapping[str, Any]) -> str:
    """What an error calls the file of a function with these globals. One from a notebook has no file."""
    return str(names.get("__file__") or f"the function {code.co_name}")


def is_library_file(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    return any(folder in _LIBRARIES or folder.name in _LIBRARY_NAMES for folder in Path(path).parents)


def local_sources(name: str) -> dict[str, bytes]:
    """The code of a module of the user's, and of the local modules that it imports. A library gives none."""
    try:
        root, name = _locate(name, Path.cwd())
    except UsageError:
        return {}
    modules = {} if _is_installed(root, name) else _collect(root, name)
    return {each: module.source for each, module in sorted(modules.items())}


def _named_transform(named: str, folder: str) -> TransformCode:
    if named.endswith(FUNCTION.format("")):
        raise UsageError(
            f"The transform {named} lived in the program that prepared this dataset, and is not stored.\n"
            "To check the ids, prepare the same records into another folder with engine: reference, and compare."
        )
    target, _, function = named.rpartition(":")
    if not target or not function.isidentifier():
        raise UsageError(f'The transform "{named}" must be written module:function or file.py:function.')
    root, name = _locate(target, Path(folder).absolute())
    modules = _collect(root, name)
    key = identity.transform_key(name, function, {each: module.source for each, module in modules.items()})
    return TransformCode(key, name, function, modules, _is_installed(root, name))


def _content_keys(path: str) -> Iterator[str]:
    """A key for the content of each file that a path, a folder or a pattern names."""
    matches = [path] if files.exists(path) else files.glob(path)
    if not matches:
        raise UsageError(f"{files.display(path)}, in transform_files: no such file or folder. Check the path.")
    for match in matches:
        try:
            found = [files.stat(match)]
        except IsADirectoryError:
            found = files.walk(match)
        for file in found:
            with files.reader(file) as stream:
                yield identity.content_key(iter(partial(stream.read, 2**22), b""))[0]


def _is_installed(root: Path, name: str) -> bool:
    return name.partition(".")[0] == "prebake" or root in _LIBRARIES or root.name in _LIBRARY_NAMES


def _collect(root: Path, name: str) -> dict[str, Module]:
    """The module of this name under `root`, with the local modules that it imports, directly or through others."""
    top, installed = name.partition(".")[0], _is_installed(root, name)
    modules: dict[str, Module] = {}
    waiting = [name]
    while waiting:
        wanted = waiting.pop()
        own = wanted.partition(".")[0] == top or not (installed or wanted.partition(".")[0] == "prebake")
        if top == "prebake":  # its key is fixed, so only the file that errors name is needed
            own = wanted == name
        if own and wanted not in modules and (module := _read(root, wanted)):
            modules[wanted] = module
            waiting += _imports(wanted, module)
            while wanted := wanted.rpartition(".")[0]:
                if _read(root, wanted):
                    waiting.append(wanted)
                else:  # a folder without __init__.py
                    modules[wanted] = Module(os.path.join(root, *wanted.split("."), "__init__.py"), b"", True)
    return modules


def _locate(target: str, folder: Path) -> tuple[Path, str]:
    """The folder that the transform's imports start from, and its module's name from there."""
    if target.endswith(".py") or "/" in target:
        path = Path(os.path.abspath(folder / os.path.expanduser(target.removesuffix(".py") + ".py")))
        if not path.is_file():
            raise UsageError(f"There is no transform file {path}. A relative path starts at the recipe's folder.")
        if "." in path.stem:
            raise UsageError(f"Python cannot import {path.name}. Rename it so that its only dot is that of .py.")
        root, parts = path.parent, [path.stem]
        while (root / "__init__.py").is_file() and root.name.isidentifier():
            root, parts = root.parent, [root.name, *parts]
        return root, ".".join(parts)
    if _read(folder, target):
        return folder, target
    top = target.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    for place in (spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
        if _read(Path(place).parent, target):
            return Path(place).parent, target
    raise UsageError(
        f'The transform\'s module "{target}" is neither in {folder} nor installed.\n'
        "Put the function in a file of its own beside the recipe, or give its path, as in tools/cleanup.py:fix."
    )


def _read(root: Path, name: str) -> Module | None:
    base = os.path.join(root, *name.split("."))
    for path, is_package in ((os.path.join(base, "__init__.py"), True), (base + ".py", False)):
        if os.path.isfile(path):
            try:
                return Module(path, Path(path).read_bytes(), is_package)
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return None


def _imports(name: str, module: Module) -> Iterator[str]:
    """Every name that an import statement anywhere in the module could mean."""
    try:
        tree = ast.parse(module.source, module.path)
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise UsageError(f"{module.path}{line}: {error.args[0]}.\nCorrect the transform's code.") from None
    package = name.split(".") if module.is_package else name.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: max(0, len(package) - node.level + 1)] if node.level else []
            base = [*start, *filter(None, [node.module])]
            yield from filter(None, [".".join(base)])
            yield from (".".join([*base, alias.name]) for alias in node.names)
