"""What an admin chooses about a runtime and a user about a job, and how their text is safely put into manifests."""

import re
from dataclasses import dataclass, fields
from typing import Any

import yaml

from prebake import files
from prebake.errors import UsageError
from prebake.files import is_sealed

Object = dict[str, Any]

DATASET = "/workspace/dataset"  # these two are fixed in the stock initializers
MODEL = "/workspace/model"
TOKENS = "/workspace/tokens"
OUTPUT = "/workspace/output"
SHIPPED = "/etc/prebake"  # the ConfigMap

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = rf"(?=.{{1,253}}\Z){_LABEL}(\.{_LABEL})*", "lower-case letters, digits, - and ."
# JobSet refuses a pod name above 63 characters, and the longest is JOB-dataset-initializer-0-0-abcde.
_JOB = r"[a-z]([-a-z0-9]{0,31}[a-z0-9])?", "at most 33 lower-case letters, digits and -, starting with a letter"
_IMAGE = r"[a-z0-9][\w.:/@-]{0,499}", "an image's name, such as registry.example.com/prebake:1"
_SIZE = r"(?=.*[1-9])\d+(\.\d+)?([MGTP]i?)", "a size as Kubernetes writes it, such as 20Gi"
_FORMS = {
    "name": _JOB,
    "job": _JOB,
    "namespace": (_LABEL, "at most 63 lower-case letters, digits and -"),
    "runtime": (rf"(trainingruntime/)?{_JOB[0]}", "a cluster-wide runtime's name, or trainingruntime/NAME"),
    "kubeflow_version": (r"v?2\.\d{1,3}(\.\d{1,3})?", "the version of Kubeflow Trainer, such as 2.1"),
    "secret": _NAME,
    "service_account": _NAME,
    "claim": _NAME,
    "storage_class": _NAME,
    "group": (r"none|1?\d{1,9}", "a group's number, or none"),
    "region": (r"[\w-]+", "a region's name, such as us-east-1"),
    "image": _IMAGE,
    "trainer_image": _IMAGE,
    "memory": _SIZE,
    "storage": _SIZE,
    "dataset_uri": (r"hf://[\w.-]+/[\w.-]+|s3://[\w.-]+(/.*)?", "hf://OWNER/NAME or s3://BUCKET/PREFIX"),
    "model_uri": (r"hf://[\w.-]+(/[\w.-]+)?|s3://[\w.-]+(/.*)?", "hf://OWNER/NAME or s3://BUCKET/PREFIX"),
    "tokens": (r"\w[\w.-]*|(s3|gs)://[\w.=/+-]+", "a folder's name, or an s3:// or gs:// address in plain characters"),
}
_MOST_PODS = 100_000  # of an Indexed Job


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The settings that no TrainJob can override. Each field is the flag of that name."""

    name: str
    image: str
    trainer_image: str
    namespace: str | None = None
    parts: int = 1
    cpus: int = 4
    memory: str | None = None
    group: str | None = None
    follow: bool = False

    def __post_init__(self) -> None:
        _check_forms(self)
        if self.parts > _MOST_PODS:
            raise UsageError(f"An Indexed Job has at most {_MOST_PODS:,} pods. Lower --parts.")


@dataclass(frozen=True, kw_only=True)
class Job:
    """The settings of one training job. Each field is the flag of that name."""

    name: str
    runtime: str | None = None
    kubeflow_version: str = "2.3"
    trainer_image: str | None = None
    script: str | None = None
    torchtune: list[str] | None = None  # its recipe and its config
    args: tuple[str, ...] = ()
    nodes: int = 1
    gpus: int = 1
    job: str | None = None
    namespace: str | None = None
    dataset_uri: str | None = None
    download: list[str] | None = None
    model_uri: str | None = None
    region: str | None = None
    tokens: str | None = None
    claim: str | None = None
    storage: str = "100Gi"
    storage_class: str | None = None
    read_write_many: bool = False
    secret: str | None = None
    service_account: str | None = None

    def __post_init__(self) -> None:
        _check_forms(self)
        for word in self.args:
            refuse_credentials(word, "--args")
        if len(self.args) > 128:
            raise UsageError("A TrainJob takes at most 128 arguments. Move some of --args into a file.")
        if self.nodes > _MOST_PODS:
            raise UsageError(f"An Indexed Job has at most {_MOST_PODS:,} pods. Lower --nodes.")
        if self.gpus < 0:
            raise UsageError(f"--gpus cannot be {self.gpus}. Give 0 or more.")
        if bool(self.script) == bool(self.torchtune):
            raise UsageError("Name one trainer: --script FILE, or --torchtune RECIPE CONFIG.")
        if self.torchtune and not (self.model_uri or self.claim):
            raise UsageError(f"torchtune loads its model from {MODEL}. Pass --model-uri, or a --claim that holds it.")
        if self.claim and (self.storage_class or self.read_write_many):
            unused = "--storage-class" if self.storage_class else "--read-write-many"
            raise UsageError(f"--claim names a claim that exists, so {unused} would do nothing. Remove one.")
        if self.download and not self.dataset_uri:
            raise UsageError("--download names paths in --dataset-uri, which is not given. Add it, or remove this.")

    @property
    def bucket(self) -> str | None:
        """The address of the tokens, if they go to a bucket and not to the claim."""
        return self.tokens if self.tokens and files.is_remote(self.tokens) else None

    @property
    def claim_name(self) -> str | None:
        """The claim that the pods mount. A job that reads from buckets and writes to one needs none."""
        needed = self.dataset_uri or self.model_uri or not self.bucket
        return self.claim or (f"{self.name}-workspace" if needed else None)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def refuse_credentials(text: str, place: str, *, queries: bool = True) -> None:
    """Many more people may read a manifest than a Secret. The message does not repeat the text."""
    written = re.search(r"://([^/\s]*@|[^/\s:]*:(?!\d+/)\S*@)", text) or (queries and re.search(r"://\S*\?\S*=", text))
    if written or is_sealed(text):
        raise UsageError(
            f"{place} has a URL with a user, a password or a query, which would stand readable in the manifests.\n"
            "Take them out, and put the credentials into the Secret that --secret names."
        )


def _check_forms(settings: Runtime | Job) -> None:
    for field in fields(settings):
        if field.name in _FORMS and (value := getattr(settings, field.name)) is not None:
            form, wanted = _FORMS[field.name]
            refuse_credentials(value, flag_of(field.name))
            if not re.fullmatch(form, value, re.ASCII):
                raise UsageError(f"{flag_of(field.name)} cannot be {value!r}. Give {wanted}.")


def literal(word: str) -> str:
    """Escape a command, an argument or a variable, in which the kubelet would expand $(NAME) and turn $$ into $."""
    return word.replace("$", "$$")


def to_yaml(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # kubectl takes y, n, 1e3 and 0o7 for booleans and numbers, where PyYAML sees no need for quotes.
    style = "|" if "\n" in text else '"' if re.fullmatch(r"[yYnN]|[-+.]*\d[\da-fA-FoOxX_.+-]*", text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent)
