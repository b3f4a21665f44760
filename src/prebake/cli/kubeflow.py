"""Write a Kubeflow Trainer runtime and a TrainJob, in which CPU pods prepare a recipe before the trainer starts."""

import argparse
import shlex
import sys
from dataclasses import fields

from prebake.cli.flags import add_recipe_flags, given_settings, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "prebake kubeflow RECIPE --name NAME --image IMAGE --trainer-image IMAGE\n"
        "       (--script FILE | --torchtune RECIPE CONFIG) [options]"
    )
    parser.add_argument("inputs", nargs="+", metavar="RECIPE", help="a YAML recipe, or input paths")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the manifests (stdout)")
    parser.add_argument("--name", required=True, help="of the runtime, and by default of all else")
    parser.add_argument("--job", metavar="NAME", help="of the TrainJob; a new one reuses the tokens")
    parser.add_argument("--namespace", metavar="NAME", help="of every object (kubectl's)")
    parser.add_argument("--secret", metavar="NAME", help="a Secret with the initializers' keys, such as ACCESS_TOKEN")
    parser.add_argument("--service-account", metavar="NAME", help="of every pod")

    add = parser.add_argument_group("storage").add_argument
    add("--dataset-uri", metavar="URI", help="hf:// or s3://, downloaded to /workspace/dataset")
    add("--model-uri", metavar="URI", help="hf:// or s3://, downloaded to /workspace/model")
    add("--tokens", metavar="FOLDER|URL", help="a folder's name on the claim (--name), or a bucket's address")
    add("--claim", metavar="NAME", help="use this claim instead of making one")
    add("--storage", metavar="SIZE", help="of the new claim (100Gi)")
    add("--storage-class", metavar="NAME", help="of the new claim")

    add = parser.add_argument_group("the prepare job").add_argument
    add("--image", required=True, help="built from prebake's Dockerfile")
    add("--parts", type=positive, metavar="N", help="pods (1)")
    add("--cpus", type=positive, metavar="N", help="of each pod (4)")
    add("--memory", metavar="SIZE", help="of each pod (1Gi for each CPU, and 1Gi more)")

    trainer = parser.add_argument_group("the trainer")
    trainer.add_argument("--trainer-image", required=True, metavar="IMAGE", help="with torch and prebake")
    trainer.add_argument("--script", metavar="FILE", help="for torchrun: a file here, or an absolute path in the image")
    trainer.add_argument("--torchtune", nargs=2, metavar=("RECIPE", "CONFIG"), help="as for tune run")
    trainer.add_argument("--args", type=_words, metavar="WORDS", help="its arguments, as in --args='--steps 100'")
    trainer.add_argument("--nodes", type=positive, metavar="N", help="pods (1)")
    trainer.add_argument("--gpus", type=int, metavar="N", help="of each pod (1)")
    add_recipe_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from prebake import files
    from prebake.errors import UsageError
    from prebake.kubeflow.job import Job
    from prebake.kubeflow.manifests import write_manifests

    given = {field.name: value for field in fields(Job) if (value := getattr(arguments, field.name)) is not None}
    text = write_manifests(Job(**given), arguments.inputs, given_settings(arguments))
    if not arguments.output:
        sys.stdout.write(text)
    elif files.absolute(arguments.output) in map(files.absolute, arguments.inputs):
        raise UsageError(f"{arguments.output} is the recipe itself. Name another file for the manifests.")
    else:
        files.write(files.absolute(arguments.output), [text.encode()])


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).lower()) from None
