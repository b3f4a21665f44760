"""Print a dataset's documents, or preview input files without writing anything.

  prebake show out --search "lighthouse"
  prebake show out --where "score < 2" --sort tokens
  prebake show chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

Trained text stands between ⟦ and ⟧, and on a terminal is also green. Text that
only spells a token begins with an escape, as in \\u003c|im_end|>.

--step and --row describe an unchanged run on the prepared dataset. With --state
they follow the run that saved it, also a stream or one that has changed.
"""

import argparse
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from prebake.cli.flags import add_unlisted_recipe_flags, counted_from_zero, given_settings, positive
from prebake.errors import UsageError, suggestion
from prebake.recipe.load import CHOOSING_KEYS, ROW_KEYS, is_recipe_file
from prebake.recipe.schema import Split

if TYPE_CHECKING:
    from prebake.inspection.show import Shown

_UNCHANGED = (
    "This describes an unchanged run on the prepared dataset. For a stream, or a run that changed, pass --state."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "prebake show OUT|RECIPE|INPUT... [-n N] [--row I | --step N | --random | --search TEXT] [options]"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="a dataset, or whatever prepare takes")
    parser.add_argument("-n", type=positive, metavar="N", help="documents in all, shared among sources (3)")
    parser.add_argument("--source", metavar="NAME", help="only this source")
    parser.add_argument("--held-out", action="store_true", help="validation documents, instead of train ones")
    parser.add_argument("--json", action="store_true", help="print JSON, with the whole text, ids and masks")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--row", type=counted_from_zero, metavar="I", help="all that this row holds, counted from 0")
    choice.add_argument("--step", type=counted_from_zero, metavar="N", help="all rows of this step, counted from 0")
    choice.add_argument("--random", action="store_true", help="random documents; --seed repeats the choice")
    choice.add_argument("--search", metavar="TEXT", help="the first documents that hold this text")
    choice.add_argument("--sort", metavar="COLUMN", help="the highest in a kept column, tokens or trained_tokens")
    choice.add_argument("--dropped", action="store_true", help="all that is not trained whole, with the reason")
    parser.add_argument("--lowest", action="store_true", help="with --sort, the lowest instead")
    parser.add_argument("--global-batch-size", type=positive, metavar="N", help="rows in a step, for --step")
    parser.add_argument("--state", metavar="FILE", help="a saved state or a Trainer's checkpoint, for --step or --row")
    add_unlisted_recipe_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from prebake.cli.printing import print_documents, print_dropped

    if arguments.state:
        if arguments.step is None and arguments.row is None:
            raise UsageError("--state goes with --step or --row.")
        if arguments.global_batch_size or arguments.source or arguments.held_out or given_settings(arguments):
            raise UsageError("The state holds the run's batch size, sources and row settings. Leave those flags out.")
    elif (arguments.step is None) != (arguments.global_batch_size is None):
        raise UsageError("--step needs --state, or else --global-batch-size. For a single row, pass --row.")
    if not (arguments.inputs or given_settings(arguments)):
        raise UsageError("Name a dataset, a recipe, or input files with --tokenizer.\nSee prebake show --help.")
    if arguments.held_out and (arguments.dropped or given_settings(arguments).keys() & {"where", "exclude"}):
        raise UsageError("Only train documents are dropped or filtered. Leave out --held-out.")
    if arguments.lowest and not arguments.sort:
        raise UsageError("--lowest goes with --sort.")
    if not arguments.dropped:
        arguments.n = arguments.n or 3
        tokenizer, documents = _from_dataset(arguments) if _names_dataset(arguments) else _from_recipe(arguments)
        print_documents(tokenizer, documents, arguments.json, searched=bool(arguments.search))
    elif _names_dataset(arguments):
        print_dropped(arguments.inputs[0], arguments.source, given_settings(arguments), arguments.n, arguments.json)
    else:
        raise UsageError("--dropped needs a dataset. Run prebake prepare, and show its output.")


def _split(arguments: argparse.Namespace) -> Split:
    return "validation" if arguments.held_out else "train"


def _names_dataset(arguments: argparse.Namespace) -> bool:
    inputs, settings = arguments.inputs, given_settings(arguments)
    if len(inputs) != 1 or is_recipe_file(inputs[0]) or "tokenizer" in settings:
        return False
    by_row = arguments.row is not None or arguments.step is not None or arguments.dropped
    if settings.keys() - set(ROW_KEYS if by_row else [*CHOOSING_KEYS, *["seed"] * arguments.random]):
        raise UsageError(
            "These flags preview input files, together with --tokenizer. To show a dataset, leave them out.\n"
            "Row settings such as --seq-len go with --row, --step or --dropped."
        )
    return not os.path.isfile(inputs[0])


def _from_dataset(arguments: argparse.Namespace) -> tuple[bytes, Iterable["Shown"]]:
    from prebake import api
    from prebake.inspection import show
    from prebake.loading.dataset import stored_of
    from prebake.loading.warnings import show_warnings
    from prebake.messages import NO_ORIGINS

    if arguments.state:
        data, rows, positions = show.rows_of_step(arguments.inputs[0], arguments.state, arguments.step, arguments.row)
        return stored_of(data).tokenizer_json(), show.in_rows(rows, positions)
    data, settings, split = api.open(arguments.inputs[0]), given_settings(arguments), _split(arguments)
    stored, tokenizer = stored_of(data), stored_of(data).tokenizer_json()
    if not all(source.origins for source in stored.manifest.sources):
        logging.getLogger("prebake").warning(NO_ORIGINS)
    if (first := arguments.row if arguments.step is None else arguments.step) is not None:
        size = arguments.global_batch_size or 1
        rows = data.rows(split, arguments.source, **settings)
        show_warnings(stored.folder.url, rows.info()["warnings"])
        print(_UNCHANGED, file=sys.stderr)
        return tokenizer, show.in_rows(rows, range(first * size, (first + 1) * size))
    filters = {key: value for key, value in settings.items() if key in CHOOSING_KEYS}
    show_warnings(stored.folder.url, [] if filters else data.info()["warnings"])
    chosen = stored.choose({**filters, "repeat": {}}, split, arguments.source, mixed=False)
    if arguments.sort:
        keys = show.column_named(stored, chosen.sources, arguments.sort)
        return tokenizer, show.highest(stored, chosen, split, arguments.n, keys, arguments.lowest)
    if arguments.random and (chosen.settings.where or chosen.settings.exclude or chosen.settings.by):
        return tokenizer, show.highest(stored, chosen, split, arguments.n, show.random_keys(settings.get("seed")))
    if arguments.random:
        documents = [data.documents(source.name, split) for source in chosen.sources]
        return tokenizer, show.at_random(documents, arguments.n, settings.get("seed"))
    each = {s.name: show.chosen_documents(stored, chosen._replace(sources=[s]), split) for s in chosen.sources}
    return tokenizer, _first(arguments, tokenizer, each)


def _from_recipe(arguments: argparse.Namespace) -> tuple[bytes, Iterable["Shown"]]:
    from prebake import api
    from prebake.inspection.preview import preview

    chooses = arguments.sort or arguments.random or given_settings(arguments).keys() & {*CHOOSING_KEYS}
    if chooses or arguments.row is not None or arguments.step is not None:
        raise UsageError(
            "--row, --step, --random, --sort and filters need a dataset. Run prebake prepare, and show its output."
        )
    tokenizer, sources = preview(api.load_recipe(arguments.inputs, given_settings(arguments)), _split(arguments))
    if arguments.source:
        if arguments.source not in sources:
            raise UsageError(f'There is no source "{arguments.source}". {suggestion(arguments.source, sources)}')
        sources = {arguments.source: sources[arguments.source]}
    return tokenizer, _first(arguments, tokenizer, sources)


def _first(arguments: argparse.Namespace, tokenizer: bytes, sources: dict[str, Iterator["Shown"]]) -> list["Shown"]:
    from prebake.inspection.show import holding, in_turn

    if arguments.search:
        sources = {name: holding(arguments.search, documents, tokenizer) for name, documents in sources.items()}
    return in_turn(sources, arguments.n)
