"""The files that travel in a ConfigMap: the recipe as pods must read it, its transforms, and the trainer's file."""

import logging
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec

from prebake import api, files
from prebake.errors import UsageError
from prebake.kubeflow.job import DATASET, MODEL, SHIPPED, Job, refuse_credentials, to_yaml
from prebake.loading.exclusions import listed_entries
from prebake.recipe.held_out import reads_validation_paths
from prebake.recipe.load import RUN_KEYS, read_recipe
from prebake.recipe.schema import Recipe, Source
from prebake.records.templates import settle_template
from prebake.records.transform.code import collect_transform

RECIPE = "recipe.yaml"


class Shipment:
    """Collects the files for a job's ConfigMap, and notes which paths of the dataset its pods will read."""

    def __init__(self, job: Job) -> None:
        self.files: dict[str, bytes] = {}  # by their paths below SHIPPED
        self.dataset_paths: list[str] = []  # the paths and globs that the recipe reads, relative to DATASET
        self.trainer_reads_s3 = bool(job.bucket)
        self._job = job

    def add_recipe(self, inputs: list[str], settings: Mapping[str, Any]) -> Recipe:
        if self._job.model_uri and "tokenizer" not in {**read_recipe(inputs)[0], **settings}:
            settings = {**settings, "tokenizer": MODEL}
        recipe = api.load_recipe(inputs, settings)
        for warning in chain.from_iterable(recipe.warnings.values()):  # the pods get the settings already merged
            logging.getLogger("prebake").warning(warning)
        if not isinstance(recipe.tokenizer, str):
            raise UsageError("A tokenizer object cannot reach the pods.\nSave it with the model, and name that.")
        plain = msgspec.to_builtins({key: value for key, value in recipe.not_default().items() if key in RUN_KEYS})
        plain["tokenizer"] = self._tokenizer(recipe.tokenizer, recipe.folder)
        plain["sources"] = []
        for number, source in enumerate(recipe.sources):
            if reads_validation_paths(recipe.sources, number):
                plain["sources"][-1]["validation_paths"] = [self._path(path, recipe.folder) for path in source.paths]
            else:
                plain["sources"].append(self._source(source, recipe.folder))
        if recipe.decontaminate:
            plain["decontaminate"] = [self._source(test_set, recipe.folder) for test_set in recipe.decontaminate]
        rows = msgspec.to_builtins(recipe.rows.not_default())
        if isinstance(listed := recipe.rows.exclude, str):  # a list that is here travels inside the recipe
            if os.path.isfile(listed):
                rows["exclude"] = list(listed_entries(listed))
            else:
                advice = f"Put the list of exclude at {files.display(listed)} on this machine, or into a bucket."
                rows["exclude"] = self._for_trainer(listed, recipe.folder, advice)
        elif listed:  # a file below the recipe's folder lies elsewhere in the pods
            here = f"{recipe.folder}/"
            rows["exclude"] = [self._path(entry, here) if entry.startswith(here) else entry for entry in listed]
        for text in _strings(plain):
            refuse_credentials(text, "The recipe", queries=False)
        self._add(RECIPE, to_yaml({**plain, **rows}).encode())
        return recipe

    def add_file(self, path: str) -> str:
        """Where the trainer finds a file of this machine. An absolute path that is not here is in its image."""
        if os.path.isabs(path) and not os.path.exists(path):
            return path
        try:
            content = files.read(files.absolute(path))
        except FileNotFoundError:
            raise UsageError(
                f"There is no file {path}.\nGive a file to send along, or an absolute path in the trainer's image."
            ) from None
        self._add(name := f"trainer/{os.path.basename(path)}", content)
        return f"{SHIPPED}/{name}"

    def _add(self, path: str, content: bytes) -> None:
        if self.files.setdefault(path, content) != content:
            raise UsageError(f"Two different files would both be {SHIPPED}/{path} in the pods. Rename one.")

    def _tokenizer(self, name: str, folder: str) -> str:
        if not (files.is_remote(name) or os.path.isabs(name) or name.startswith(".") or name.endswith(".json")):
            return name
        if not (files.is_remote(name) or is_below(name, MODEL) or is_below(name, DATASET)):
            raise UsageError(
                f"The tokenizer {name} is on this machine, and the pods will not have it.\n"
                f"Give a hub name, a bucket's folder, or {MODEL} with --model-uri."
            )
        if name.endswith(".json") and is_below(name, DATASET):
            self._path(os.path.dirname(name), folder)  # its special tokens and template lie beside it
        return self._path(name, folder)

    def _source(self, source: Source, folder: str) -> dict[str, Any]:
        template = source.chat_template or ""
        if is_below(template, MODEL) or is_below(template, DATASET) or files.is_remote(template):
            self._path(template, folder)
        else:
            source = settle_template(source)
        plain: dict[str, Any] = msgspec.to_builtins(source.not_default())
        if source.paths:
            plain["paths"] = [self._path(path, folder) for path in source.paths]
        if source.image_folder:
            plain["image_folder"] = self._path(source.image_folder, folder)
        if source.prepared:
            plain["prepared"] = self._for_trainer(source.prepared, folder, "Borrow that dataset from a bucket.")
        if source.transform and source.transform_files:  # they are data, which only the pods need to have
            plain["transform_files"] = [self._path(path, folder) for path in source.transform_files]
            source = msgspec.structs.replace(source, transform_files=())
        code = collect_transform(source, folder)
        if code and not code.installed:
            plain["transform"] = f"{code.module}:{code.function}"
            for name, module in code.modules.items():
                if os.path.isfile(module.path):  # a package may have no __init__.py
                    self._add(name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py"), module.source)
        return plain

    def _for_trainer(self, path: str, folder: str, advice: str) -> str:
        """A path that the trainer reads too, as the pods must name it."""
        if not (files.is_remote(path) or is_below(path, MODEL)):
            raise UsageError(f"The trainer reads {files.display(path)} too, and its pods will not have it.\n{advice}")
        self.trainer_reads_s3 |= path.startswith("s3://")
        return self._path(path, folder)

    def _path(self, path: str, folder: str) -> str:
        """A path as the pods must name it. The dataset's folder there stands for the recipe's folder here."""
        if files.is_remote(path):
            refuse_credentials(path, "The recipe")
            return path
        if not (is_below(path, DATASET) or is_below(path, MODEL)):
            start = next((start for start in (folder, os.getcwd()) if is_below(path, start)), None)
            if start is None:
                raise UsageError(
                    f"The pods will not have {path}.\n"
                    f"Give a bucket's address, or a path below the recipe's folder, which there becomes {DATASET}."
                )
            path = os.path.normpath(os.path.join(DATASET, os.path.relpath(path, start)))
        flag, uri = (
            ("--model-uri", self._job.model_uri) if is_below(path, MODEL) else ("--dataset-uri", self._job.dataset_uri)
        )
        if not (uri or self._job.claim):
            raise UsageError(
                f"The pods would read {path}, and nothing puts it there.\n"
                f"Pass {flag} to have it downloaded, or a --claim that holds it; or name a bucket in the recipe."
            )
        if is_below(path, DATASET):
            self.dataset_paths.append(os.path.relpath(path, DATASET))
        return path


def is_below(path: str, folder: str) -> bool:
    return os.path.join(os.path.normpath(path), "").startswith(os.path.join(folder, ""))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
