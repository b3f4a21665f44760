"""What the user chooses about a training job, and where its pods find things."""

import re
from dataclasses import dataclass

from prebake import files
from prebake.errors import UsageError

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
    "secret": _NAME,
    "service_account": _NAME,
    "claim": _NAME,
    "storage_class": _NAME,
    "image": _IMAGE,
    "trainer_image": _IMAGE,
    "memory": _SIZE,
    "storage": _SIZE,
    "dataset_uri": (r"hf://[\w.-]+/[\w.-]+|s3://[\w.-]+(/.*)?", "hf://OWNER/NAME or s3://BUCKET/PREFIX"),
    "model_uri": (r"hf://[\w.-]+(/[\w.-]+)?|s3://[\w.-]+(/.*)?", "hf://OWNER/NAME or s3://BUCKET/PREFIX"),
    "tokens": (r"\w[\w.-]*|(s3|gs)://[\w.=/+-]+", "a folder's name, or an s3:// or gs:// address in plain characters"),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """Each field is the flag of that name."""

    name: str
    image: str
    trainer_image: str
    script: str | None = None
    torchtune: list[str] | None = None  # its recipe and its config
    args: tuple[str, ...] = ()
    nodes: int = 1
    gpus: int = 1
    job: str | None = None
    namespace: str | None = None
    dataset_uri: str | None = None
    model_uri: str | None = None
    parts: int = 1
    cpus: int = 4
    memory: str | None = None
    tokens: str | None = None
    claim: str | None = None
    storage: str = "100Gi"
    storage_class: str | None = None
    secret: str | None = None
    service_account: str | None = None

    def __post_init__(self) -> None:
        for field, (form, wanted) in _FORMS.items():
            if (value := getattr(self, field)) is not None:
                flag = "--" + field.replace("_", "-")
                refuse_credentials(value, flag)
                if not re.fullmatch(form, value, re.ASCII):
                    raise UsageError(f"{flag} cannot be {value!r}. Give {wanted}.")
        for word in self.args:
            refuse_credentials(word, "--args")
        if len(self.args) > 128:
            raise UsageError("A TrainJob takes at most 128 arguments. Move some of --args into a file.")
        if max(self.parts, self.nodes) > 100_000:
            raise UsageError("An Indexed Job has at most 100,000 pods. Lower --parts or --nodes.")
        if self.gpus < 0:
            raise UsageError(f"--gpus cannot be {self.gpus}. Give 0 or more.")
        if bool(self.script) == bool(self.torchtune):
            raise UsageError("Name one trainer: --script FILE, or --torchtune RECIPE CONFIG.")
        if self.torchtune and not (self.model_uri or self.claim):
            raise UsageError(f"torchtune loads its model from {MODEL}. Pass --model-uri, or a --claim that holds it.")
        if self.claim and self.storage_class:
            raise UsageError("--claim names a claim that exists, so --storage-class would do nothing. Remove one.")

    @property
    def bucket(self) -> str | None:
        return self.tokens if self.tokens and files.is_remote(self.tokens) else None


def refuse_credentials(text: str, place: str, *, queries: bool = True) -> None:
    """Many more people may read a manifest than a Secret. The message does not repeat the text."""
    if re.search(r"://([^/\s]*@|[^/\s:]*:(?!\d+/)\S*@)", text) or (queries and re.search(r"://\S*\?\S*=", text)):
        raise UsageError(
            f"{place} has a URL with a user, a password or a query, which would stand readable in the manifests.\n"
            "Take them out, and put the credentials into the Secret that --secret names."
        )
