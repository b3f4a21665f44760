"""Remove the files that no version of a dataset needs, such as those that an interrupted run left.

With --old-versions, the earlier versions go too. A job that reads or borrows one would fail: spare it with --keep.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="OUT", help="the folder or address of a prepared dataset")
    parser.add_argument("--dry-run", action="store_true", help="list what would be removed, and remove nothing")
    parser.add_argument("--old-versions", action="store_true", help="remove the earlier versions too")
    parser.add_argument("--keep", action="extend", nargs="+", metavar="VERSION", help="remove all earlier but these")


def run(arguments: argparse.Namespace) -> None:
    from prebake import files
    from prebake.errors import printable
    from prebake.inspection.clean import clean
    from prebake.recipe.values import format_size

    keep = arguments.keep or ([] if arguments.old_versions else None)
    unused = clean(files.absolute(arguments.dataset), keep, dry_run=arguments.dry_run)
    verb = "to remove" if arguments.dry_run else "removed"
    if arguments.dry_run:
        for file in unused.files:
            print(printable(files.display(file.url)))
    if unused.versions:
        print(f"Versions {verb}: {', '.join(unused.versions)}.")
    print(f"Unused files {verb}: {len(unused.files):,} ({format_size(sum(file.size for file in unused.files))}).")
