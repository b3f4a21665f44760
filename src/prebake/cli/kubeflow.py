"""Write manifests for Kubeflow Trainer, in which CPU pods prepare the tokens."""

import argparse
import shlex
import sys
from dataclasses import fields
from typing import Any

from prebake.cli.flags import add_unlisted_recipe_flags, given_settings, positive
from prebake.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "prebake kubeflow --runtime-only --name NAME --image IMAGE --trainer-image IMAGE [options]\n"
        "       prebake kubeflow RECIPE --name NAME --runtime NAME TRAINER [options]\n"
        "       prebake kubeflow RECIPE --name NAME --image IMAGE --trainer-image IMAGE TRAINER [options]\n\n"
        "The first writes a runtime for an admin to install once, the second a job that\n"
        "uses it, and the third a job with a runtime of its own. TRAINER is\n"
        "--script FILE, or --torchtune RECIPE CONFIG."
    )
    parser.add_argument("inputs", nargs="*", metavar="RECIPE", help="a YAML recipe, or input paths")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the manifests (stdout)")
    parser.add_argument("--name", required=True, help="names the objects and the tokens' folder")
    parser.add_argument("--job", metavar="NAME", help="names the TrainJob; a new job reuses the tokens")
    parser.add_argument("--namespace", metavar="NAME", help="the objects' namespace (kubectl's current one)")
    parser.add_argument("--secret", metavar="NAME", help="a Secret with the initializers' keys, such as ACCESS_TOKEN")
    parser.add_argument("--service-account", metavar="NAME", help="the service account of every pod")
    parser.add_argument("--runtime", metavar="NAME", help="use this installed runtime instead of writing one")
    parser.add_argument("--kubeflow-version", metavar="2.N", help="Kubeflow Trainer's version, for --runtime (2.3)")

    add = parser.add_argument_group("storage").add_argument
    add("--dataset-uri", metavar="URI", help="hf:// or s3://; what the recipe reads goes to /workspace/dataset")
    add("--download", action="append", metavar="PATH", help="more of --dataset-uri to download; a dot for all of it")
    add("--model-uri", metavar="URI", help="hf:// or s3://, downloaded to /workspace/model")
    add("--region", metavar="NAME", help="the S3 buckets' region (the Secret's REGION)")
    add("--tokens", metavar="FOLDER|URL", help="a folder's name on the claim (--name), or a bucket's address")
    add("--claim", metavar="NAME", help="use this claim instead of making one")
    add("--storage", metavar="SIZE", help="the new claim's size (100Gi)")
    add("--storage-class", metavar="NAME", help="the new claim's storage class")
    add("--read-write-many", action="store_true", default=None, help="let several machines mount the new claim")

    add = parser.add_argument_group("the runtime").add_argument
    add("--runtime-only", action="store_true", help="write a runtime that any job can use, and no job")
    add("--image", help="the prepare pods' image; see Dockerfile")
    add("--parts", type=positive, metavar="N", help="prepare pods (1)")
    add("--cpus", type=positive, metavar="N", help="CPUs of each prepare pod (4)")
    add("--memory", metavar="SIZE", help="memory of each (1Gi for each CPU, and 1Gi more)")
    add("--group", metavar="GID|none", help="the group that may write to the claim; none on OpenShift (65532)")
    add("--follow", action="store_true", default=None, help="start the trainer beside prepare, for prebake.follow")

    trainer = parser.add_argument_group("the trainer")
    trainer.add_argument("--trainer-image", metavar="IMAGE", help="with torch and prebake; see Dockerfile.trainer")
    trainer.add_argument("--script", metavar="FILE", help="for torchrun: a file here, or an absolute path in the image")
    trainer.add_argument("--torchtune", nargs=2, metavar=("RECIPE", "CONFIG"), help="as for tune run")
    trainer.add_argument("--args", type=_words, metavar="WORDS", help="its arguments, as in --args='--steps 100'")
    trainer.add_argument("--nodes", type=positive, metavar="N", help="trainer pods (1)")
    trainer.add_argument("--gpus", type=int, metavar="N", help="GPUs of each trainer pod (1)")
    add_unlisted_recipe_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from prebake import files

    text = _manifests(arguments)
    if not arguments.output:
        sys.stdout.write(text)
    elif files.absolute(arguments.output) in map(files.absolute, arguments.inputs):
        raise UsageError(f"{arguments.output} is the recipe itself. Name another file for the manifests.")
    else:
        files.write(files.absolute(arguments.output), [text.encode()])


def _manifests(arguments: argparse.Namespace) -> str:
    from prebake.kubeflow.job import Job, Runtime, flag_of
    from prebake.kubeflow.manifests import write_job, write_shared_runtime

    of_job, of_runtime, settings = _given(arguments, Job), _given(arguments, Runtime), given_settings(arguments)
    if arguments.runtime_only:
        of_job.pop("kubeflow_version", None)  # one runtime suits every version
        if extra := [*arguments.inputs, *(flag_of(key) for key in of_job | settings if key not in of_runtime)]:
            raise UsageError(
                f"{extra[0]} belongs to a job, and --runtime-only writes a runtime for all jobs.\n"
                f"Give it later, with --runtime {arguments.name}."
            )
    elif not arguments.inputs:
        raise UsageError("Give a recipe or input paths, or --runtime-only.\nSee prebake kubeflow --help.")
    if arguments.runtime is not None:
        if fixed := [key for key in of_runtime if key not in of_job]:
            raise UsageError(
                f"{flag_of(fixed[0])} is fixed by the installed runtime: a TrainJob cannot change it.\n"
                "Remove it, or have another runtime installed with --runtime-only."
            )
        return write_job(Job(**of_job), None, arguments.inputs, settings)
    if absent := [flag_of(key) for key in ("image", "trainer_image") if key not in of_runtime]:
        raise UsageError(f"A runtime needs {' and '.join(absent)}. To use an installed one, pass --runtime NAME.")
    if arguments.runtime_only:
        return write_shared_runtime(Runtime(**of_runtime))
    return write_job(Job(**of_job), Runtime(**of_runtime), arguments.inputs, settings)


def _given(arguments: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """The flags that were given for the fields of a dataclass."""
    return {field.name: value for field in fields(settings) if (value := getattr(arguments, field.name)) is not None}


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).lower()) from None
