"""Tokenize files or a recipe into a dataset. A rerun builds only what has changed."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from prebake import files
from prebake.cli.flags import add_recipe_flags, given_settings, positive
from prebake.errors import PrebakeError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "prebake prepare INPUT... -o OUT [--tokenizer NAME] [options]"
    parser.description = (
        f"{__doc__}\n\n"
        "  prebake prepare data/*.jsonl --tokenizer openai-community/gpt2 -o out\n"
        "  prebake prepare recipe.yaml -o out\n\n"
        "A flag overrides the recipe, for every source. Defaults stand in parentheses."
    )
    common, running = parser.add_argument_group("common"), parser.add_argument_group("running")
    common.add_argument("inputs", nargs="*", metavar="INPUT", help="files, folders, globs or URLs; or a YAML recipe")
    common.add_argument("-o", "--output", required=True, metavar="OUT", help="a folder, or an s3:// or gs:// address")
    running.add_argument("--workers", type=positive, metavar="N", help="cores to work on (all that are usable)")
    running.add_argument("--executor", default="local", metavar="local|ray", help="where the workers run (local)")
    running.add_argument("--part", metavar="I/N|auto", help="build one share of a job array, counted from 0")
    running.add_argument("--json", action="store_true", help="print the result or the error as JSON")
    add_recipe_flags(parser, common)


def run(arguments: argparse.Namespace) -> None:
    from prebake.builder.processes import head_start

    started = time.monotonic()

    def report(facts: dict[str, Any]) -> None:
        if arguments.json:
            print(json.dumps({**facts, "seconds": round(time.monotonic() - started, 3)}, indent=2), flush=True)

    try:
        with head_start(arguments.output, arguments.executor):
            _prepare(arguments, report)
    except (Exception, KeyboardInterrupt) as error:
        message = str(error) if isinstance(error, PrebakeError) else files.redact(repr(error))
        report({"finished": False, "error": {"type": type(error).__name__, "message": message}})
        raise


def _prepare(arguments: argparse.Namespace, report: Callable[[dict[str, Any]], None]) -> None:
    from prebake import api
    from prebake.builder.prepare import prepare, run_facts, summarize
    from prebake.builder.schedule import parse_part
    from prebake.loading.dataset import dataset_of
    from prebake.loading.warnings import show_warnings

    output = files.absolute(arguments.output)
    recipe = api.load_recipe(arguments.inputs, given_settings(arguments), output, from_python=False)
    part = parse_part(arguments.part, output) if arguments.part else None
    with redirect_stdout(sys.stderr):  # Ray and transforms print; stdout is for the result
        outcome = prepare(recipe, output, workers=arguments.workers, executor=arguments.executor, part=part)
    info = dataset_of(output, outcome.manifest).info() if outcome.manifest else {}
    report({**info, **run_facts(outcome)})
    if not arguments.json:
        print(printable(summarize(outcome, output)), flush=True)
    show_warnings(output, info.get("warnings", ()), outcome.shown)
