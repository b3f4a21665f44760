"""A tokenizer's files, from a folder, the hub or an object."""

import contextlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from prebake import files
from prebake.errors import StorageError, UsageError
from prebake.images import PROCESSOR
from prebake.tokenizer.processor_config import IMAGE_PROCESSOR

MAIN = "tokenizer.json"
NAMED_TEMPLATES = "additional_chat_templates"
_NAMES = (
    MAIN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "config.json",
)
_VISION_NAMES = (PROCESSOR, IMAGE_PROCESSOR)
_CONVERT = "Make one with transformers: AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)."


class TokenizerFiles(NamedTuple):
    """A tokenizer that exists in memory only."""

    name: str
    files: dict[str, bytes]


def read_files(tokenizer: Any) -> tuple[str, dict[str, bytes]]:
    """What to call the tokenizer, and those of its files that exist."""
    if isinstance(tokenizer, TokenizerFiles):
        return tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        return _from_object(tokenizer)
    name = os.fspath(tokenizer)
    url = files.absolute(name)
    if files.is_remote(url) or os.path.exists(url):
        return files.redact(name), _from_path(url)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", name) or name.endswith(".json"):
        raise UsageError(
            f'There is no tokenizer at "{name}".\n'
            "Give a folder that holds tokenizer.json, that file, or a hub name such as openai-community/gpt2."
        )
    repository, _, revision = name.partition("@")
    return name, _from_hub(repository, revision or "main")


def _from_path(url: str) -> dict[str, bytes]:
    folder, _, last = url.rpartition("/")
    if last != MAIN:
        # Under another name, the files beside it may be another's. A query may be what names the file.
        if files.unsealed(url).endswith(".json") or os.path.isfile(url):
            try:
                return {MAIN: files.read(url)}
            except FileNotFoundError:
                raise UsageError(f"There is no tokenizer at {files.display(url)}. Check the path.") from None
        folder = url
    named = [] if files.is_remote(url) else files.names(files.join(folder, NAMED_TEMPLATES))
    templates = [f"{NAMED_TEMPLATES}/{name}" for name in sorted(named) if name.endswith(".jinja")]
    found = {}
    for name in (*_NAMES, *_VISION_NAMES, *templates):
        with contextlib.suppress(FileNotFoundError):
            found[name] = files.read(files.join(folder, name))
    if MAIN not in found:
        raise UsageError(f"{files.display(folder)} holds no tokenizer.json.\n{_CONVERT}")
    return found


def _from_object(tokenizer: Any) -> tuple[str, dict[str, bytes]]:
    if hasattr(tokenizer, "image_processor"):
        return _from_processor(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    compiled = type(backend).__name__ == "CompiledTokenizer"  # of tokenizers 1.0; it gives its JSON only to pickle
    if not compiled and not hasattr(backend, "to_str"):
        raise UsageError(
            f"A {type(tokenizer).__name__} cannot be used as a tokenizer.\n"
            "Give a hub name, a folder, a tokenizer.json, a tokenizers.Tokenizer or a fast transformers tokenizer."
        )
    main = json.loads(backend.__reduce__()[1][0] if compiled else backend.to_str())
    main.update(truncation=None, padding=None)  # transformers leaves here whatever its last call asked for
    roles = getattr(tokenizer, "special_tokens_map", {})
    config: dict[str, Any] = {role: str(token) for role, token in roles.items() if role.endswith("_token")}
    config["chat_template"] = getattr(tokenizer, "chat_template", None)
    found = {MAIN: json.dumps(main, ensure_ascii=False).encode(), "tokenizer_config.json": json.dumps(config).encode()}
    return getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__, found


def _from_processor(processor: Any) -> tuple[str, dict[str, bytes]]:
    name, found = _from_object(processor.tokenizer)
    config = json.loads(found["tokenizer_config.json"])
    config["chat_template"] = processor.chat_template or config["chat_template"]
    settings = {"tokenizer_config.json": json.dumps(config), PROCESSOR: processor.to_json_string()}
    return name, found | {file: text.encode() for file, text in settings.items()}


def _hub_cache() -> Path:
    """Where huggingface_hub keeps files. Importing it to ask would take longer than an unchanged run."""
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def _from_hub(repository: str, revision: str) -> dict[str, bytes]:
    """All files of one commit. The network is asked only about those that the cache knows nothing of."""
    cache = _hub_cache() / f"models--{repository.replace('/', '--')}"
    commit = revision
    with contextlib.suppress(OSError):
        commit = (cache / "refs" / revision).read_text().strip()
    snapshot = cache / "snapshots" / commit
    if not (snapshot / MAIN).is_file():
        snapshot = _download_main(repository, revision)
    found = _from_snapshot(repository, snapshot, _NAMES)
    sees = b'"vision_config"' in found.get("config.json", b"")
    return found | _from_snapshot(repository, snapshot, _VISION_NAMES if sees else ())


def _from_snapshot(repository: str, snapshot: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    unknown = [name for name in names if not (snapshot / name).is_file() and not (absent / name).exists()]
    if unknown:
        _download_others(repository, snapshot.name, unknown, absent)
    return {name: (snapshot / name).read_bytes() for name in names if (snapshot / name).is_file()}


def _download(repository: str, revision: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, utils

    hub: Any = utils
    was_quiet = hub.are_progress_bars_disabled()
    if not was_quiet:
        hub.disable_progress_bars()
    try:
        return Path(hf_hub_download(repository, name, revision=revision, cache_dir=_hub_cache()))
    finally:
        if not was_quiet:
            hub.enable_progress_bars()


def _download_main(repository: str, revision: str) -> Path:
    from huggingface_hub import errors

    try:
        return _download(repository, revision, MAIN).parent
    except errors.GatedRepoError:
        raise UsageError(
            f'The tokenizer "{repository}" is gated.\nAccept its terms on its hub page, then set HF_TOKEN.'
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f'"{repository}" has no revision "{revision}". Give a branch, a tag or a commit.') from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f'The tokenizer "{repository}" is neither a path here nor a model on the hub.\n'
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # which HTTP library's errors these are depends on the release
        if _is_absent(error):
            raise UsageError(
                f'"{repository}" is not a path here, and the hub has no tokenizer.json under that name.\n'
                f"Check the spelling. If the model has no such file: {_CONVERT}"
            ) from None
        raise StorageError(
            f'The tokenizer "{repository}" is not a path here, is not cached, and the hub did not give it '
            f"({type(error).__name__}).\nCheck the spelling, the network and HF_TOKEN, or give a folder that holds it."
        ) from None


def _download_others(repository: str, commit: str, names: list[str], absent: Path) -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return
    for name in names:
        try:
            _download(repository, commit, name)
        except Exception as error:
            if not _is_absent(error):
                logging.getLogger("prebake").warning(
                    f"The hub did not say whether {repository} has {name} ({type(error).__name__}); using the cached "
                    "files alone. Set HF_HUB_OFFLINE=1 to do so without asking."
                )
                return
            with contextlib.suppress(OSError):  # the library leaves this mark too, but not behind every mirror
                absent.mkdir(parents=True, exist_ok=True)
                (absent / name).touch()


def _is_absent(error: Exception) -> bool:
    causes = (error, error.__cause__)
    return any(getattr(getattr(cause, "response", None), "status_code", None) == 404 for cause in causes)
