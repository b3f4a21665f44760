"""The steps of a runtime (the stock initializers, then prepare, then the trainer), and what one job adds to them.

The steps depend on no recipe or job. A job's variables, volumes and service account are written into a runtime of its
own, or carried by a TrainJob that uses a shared runtime.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prebake.identity import key_of
from prebake.kubeflow.downloads import Download
from prebake.kubeflow.job import DATASET, MODEL, OUTPUT, SHIPPED, TOKENS, Job, Object, Runtime, literal
from prebake.kubeflow.shipping import RECIPE

INITIALIZERS = {"dataset-initializer": DATASET, "model-initializer": MODEL}
STEPS = (*INITIALIZERS, "prepare", "finish", "node")  # each is a replicated job, with one container of the same name
WORKSPACE = "initializer"  # the claim's volume: the controller demands this name of the initializers' mounts

# A TrainJob cannot mount one volume at several paths, so a shared runtime has the mounts, and these name the folders.
FOLDER_VARIABLES = {
    DATASET: "PREBAKE_DATASET_FOLDER",
    MODEL: "PREBAKE_MODEL_FOLDER",
    TOKENS: "PREBAKE_TOKENS_FOLDER",
    OUTPUT: "PREBAKE_OUTPUT_FOLDER",
}

_INITIALIZER_IMAGE = "ghcr.io/kubeflow/trainer/{}:v2.3.0"
_IMAGE_GROUP = "65532"  # the Dockerfiles'
_HOME = {"name": "HOME", "value": "/tmp"}  # a user that the cluster assigns has no home in the image

Folders = Mapping[str, Object]  # for each path that is mounted from the claim, its subPath or subPathExpr
# The Secret has the initializers' keys. prebake's libraries know them under other names.
_HUB_KEYS = {"ACCESS_TOKEN": "HF_TOKEN"}
_S3_KEYS = {
    "ENDPOINT": "AWS_ENDPOINT_URL",
    "ACCESS_KEY_ID": "AWS_ACCESS_KEY_ID",
    "SECRET_ACCESS_KEY": "AWS_SECRET_ACCESS_KEY",
    "REGION": "AWS_DEFAULT_REGION",
}


def replicated_jobs(runtime: Runtime, steps: Sequence[str], folders: Folders) -> list[Object]:
    """Makes a JobSet's job of each step. Each waits for the one before it, since Trainer 2.0 allows one dependency."""
    jobs: list[Object] = []
    for step in steps:
        if step in INITIALIZERS:
            job = _initializer(runtime, step, folders)
        elif step == "node":
            job = _trainer(runtime, folders)
        else:
            job = _prepare(runtime, step, folders)
        waits = {"dependsOn": [{"name": jobs[-1]["name"], "status": "Complete"}]} if jobs else {}
        if step == "node" and runtime.follow:  # ready: every pod of it runs, or has succeeded
            waits = {"dependsOn": [{"name": "prepare", "status": "Ready"}]}
        jobs.append({"name": step, "replicas": 1, **waits, "template": job})
    return jobs


def _initializer(runtime: Runtime, name: str, folders: Folders) -> Object:
    module = "pkg.initializers." + name.removesuffix("-initializer")
    container = {
        "name": name,
        "image": _INITIALIZER_IMAGE.format(name),
        # The image's own command fails without a URI, and a TrainJob cannot leave a step out.
        "command": ["sh", "-c", f'[ -z "$STORAGE_URI" ] || exec python -m {module}'],
        "env": [_HOME],
        "volumeMounts": _mounts(folders, writes=INITIALIZERS[name]),
    }
    return _job(_pod(runtime, container), ancestor=name)


def memory_of(runtime: Runtime, unit_size: int = 0) -> str:
    """The memory of a prepare pod. A worker needs about ten times the unit that it builds."""
    return runtime.memory or f"{math.ceil(runtime.cpus * max(1, 10 * unit_size / 2**30)) + 1}Gi"


def _prepare(runtime: Runtime, name: str, folders: Folders) -> Object:
    """The step `prepare`, or `finish`, which runs it again: parts that saw different inputs write no manifest."""
    pods = runtime.parts if name == "prepare" else 1
    resources = {"cpu": str(runtime.cpus), "memory": memory_of(runtime)}
    arguments = ["prepare", f"{SHIPPED}/{RECIPE}", "-o", "$(PREBAKE_DATA)", "--workers", str(runtime.cpus)]
    variables = [_HOME, *_build_name(runtime)]
    if pods > 1:
        arguments += ["--part", "auto"]
        variables.append({"name": "JOB_COMPLETIONS", "value": str(pods)})
    container = {
        "name": name,
        "image": runtime.image,
        "command": ["prebake", *arguments],
        "env": variables,
        "resources": {"requests": resources, "limits": resources},
        # No runAsUser: the image names its user, and OpenShift assigns its own.
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [
            *_mounts(folders, reads=(DATASET, MODEL), writes=TOKENS),
            {"name": "shipped", "mountPath": SHIPPED, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    pod = {**_pod(runtime, container, {"name": "tmp", "emptyDir": {}}), "restartPolicy": "Never"}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}},  # a wrong recipe stays wrong
    ]
    # The controller sets completions to parallelism. Without an ancestor label, a TrainJob changes neither.
    counts: Object = {"completionMode": "Indexed", "parallelism": pods, "completions": pods}
    retries: Object = {"backoffLimitPerIndex": 2, "maxFailedIndexes": 0, "podFailurePolicy": {"rules": rules}}
    return _job(pod, **counts, **retries)


def _trainer(runtime: Runtime, folders: Folders) -> Object:
    container = {
        "name": "node",
        "image": runtime.trainer_image,
        "env": _build_name(runtime),
        "volumeMounts": [
            *_mounts(folders, reads=(MODEL, TOKENS), writes=OUTPUT),
            {"name": "shipped", "mountPath": SHIPPED, "readOnly": True},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
    return _job(_pod(runtime, container, {"name": "shm", "emptyDir": {"medium": "Memory"}}), ancestor="trainer")


def _build_name(runtime: Runtime) -> list[Object]:
    """Names the build after the JobSet, so that the trainer follows this run of the job and no earlier one."""
    if not runtime.follow:
        return []
    label = "metadata.labels['jobset.sigs.k8s.io/jobset-{}']"  # one that a JobSet does not set is empty
    return [
        {"name": "JOBSET_NAME", "valueFrom": {"fieldRef": {"fieldPath": label.format("name")}}},
        {"name": "JOBSET_UID", "valueFrom": {"fieldRef": {"fieldPath": label.format("uid")}}},
        {"name": "PREBAKE_BUILD", "value": "$(JOBSET_NAME)-$(JOBSET_UID)"},
    ]


def _job(pod: Object, *, ancestor: str | None = None, **job_spec: Any) -> Object:
    label = {"metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": ancestor}}} if ancestor else {}
    return {**label, "spec": {**job_spec, "template": {"spec": pod}}}


def _pod(runtime: Runtime, container: Object, *volumes: Object) -> Object:
    pod: Object = {}
    if runtime.group != "none" and any(mount["name"] == WORKSPACE for mount in container["volumeMounts"]):
        # One group for all pods, set once: changing a file's owner changes its stamp.
        group = int(runtime.group or _IMAGE_GROUP)
        pod["securityContext"] = {"fsGroup": group, "fsGroupChangePolicy": "OnRootMismatch"}
    return {**pod, "containers": [container], "volumes": list(volumes)}


def _mounts(folders: Folders, *, reads: Sequence[str] = (), writes: str) -> list[Object]:
    return [
        {"name": WORKSPACE, "mountPath": path, **folders[path], **({"readOnly": True} if path in reads else {})}
        for path in (*reads, writes)
        if path in folders
    ]


@dataclass(frozen=True)
class Additions:
    """A job's additions. `downloads` are listed by the path that they fill. `shipped` is the ConfigMap's volume."""

    job: Job
    downloads: Mapping[str, Download]
    shipped: Object
    trainer_reads_s3: bool

    def folders(self) -> dict[str, str]:
        """The claim's folder for each path in a pod.

        Every download has its own, because initializers never delete and would mix two datasets.
        """
        job = self.job
        folders = {DATASET: "dataset", MODEL: "model"} if job.claim else {}
        for path, download in self.downloads.items():
            folders[path] = f"downloads/{path.rpartition('/')[2]}-{key_of(download.uri)[:12]}"
        if not job.bucket:
            folders[TOKENS] = f"tokens/{job.tokens or job.name}"
        if job.claim_name:
            folders[OUTPUT] = f"output/{job.job or job.name}"
        return folders

    def write_into(self, replicated_job: Object) -> None:
        """Completes a step of a runtime that serves this job alone."""
        step, pod = replicated_job["name"], replicated_job["template"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        if download := self._download_of(step):
            container["env"].insert(0, {"name": "STORAGE_URI", "value": literal(download.uri)})
        container["env"] += self._variables(step)
        mounted = {mount["name"] for mount in container["volumeMounts"]}
        pod["volumes"][:0] = [volume for volume in self._volumes(step) if volume["name"] in mounted]
        pod.update(self._account())

    def initializer(self) -> Object:
        """The `initializer` of a TrainJob on a shared runtime."""
        fields = {}
        for step in INITIALIZERS:
            uri = {"storageUri": literal(download.uri)} if (download := self._download_of(step)) else {}
            fields[step.removesuffix("-initializer")] = {**uri, "env": self.shared_variables(step)}
        return fields

    def shared_variables(self, step: str) -> list[Object]:
        """The variables of a step in a shared runtime, where they also name the folders to mount."""
        folders = self.folders()
        paths = [INITIALIZERS[step]] if step in INITIALIZERS else list(FOLDER_VARIABLES)
        named = [{"name": FOLDER_VARIABLES[path], "value": folders.get(path, "unused")} for path in paths]
        return [*named, *self._variables(step)]

    def overrides(self, steps: tuple[str, ...]) -> Object:
        """The field by which a TrainJob changes a runtime's pods. Trainer 2.0, 2.1 and 2.2 each have another."""
        pods = {step: {**self._account(), "volumes": self._volumes(step)} for step in steps}
        for step in ("prepare", "finish"):  # the webhook wants the others' variables under `initializer` and `trainer`
            pods[step]["containers"] = [{"name": step, "env": self.shared_variables(step)}]
        minor = int(self.job.kubeflow_version.split(".")[1])
        if minor == 0:
            return {"podSpecOverrides": [{"targetJobs": [{"name": step}], **pod} for step, pod in pods.items()]}
        if minor == 1:
            overrides = [{"targetJobs": [{"name": step}], "spec": pod} for step, pod in pods.items()]
            return {"podTemplateOverrides": overrides}
        jobs = [{"name": step, "template": {"spec": {"template": {"spec": pod}}}} for step, pod in pods.items()]
        template = {"spec": {"replicatedJobs": jobs}}
        return {"runtimePatches": [{"manager": "prebake/kubeflow", "trainingRuntimeSpec": {"template": template}}]}

    def _download_of(self, step: str) -> Download | None:
        return self.downloads.get(INITIALIZERS.get(step, ""))

    def _variables(self, step: str) -> list[Object]:
        if step not in INITIALIZERS:
            keys = {**_HUB_KEYS, **(_S3_KEYS if self.trainer_reads_s3 or step != "node" else {})}
            return [{"name": "PREBAKE_DATA", "value": self.job.bucket or TOKENS}, *self._access(keys)]
        if not (download := self._download_of(step)):
            return []
        ignored = [{"name": "IGNORE_PATTERNS", "value": ",".join(download.ignored)}] if download.ignored else []
        names = [*_HUB_KEYS] if download.uri.startswith("hf://") else [*_S3_KEYS, "ROLE_ARN"]
        return [*ignored, *self._access({name: name for name in names})]

    def _access(self, names: Mapping[str, str]) -> list[Object]:
        """`names` gives the variable for each key of the Secret."""
        variables: list[Object] = []
        for key, name in names.items():
            if key == "REGION" and self.job.region:
                variables.append({"name": name, "value": self.job.region})
            elif self.job.secret:
                reference = {"name": self.job.secret, "key": key, "optional": True}
                variables.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
        return variables

    def _volumes(self, step: str) -> list[Object]:
        idle = step in INITIALIZERS and not self._download_of(step)
        if self.job.claim_name and not idle:
            workspace = {"name": WORKSPACE, "persistentVolumeClaim": {"claimName": self.job.claim_name}}
        else:
            workspace = {"name": WORKSPACE, "emptyDir": {}}
        return [workspace] if step in INITIALIZERS else [workspace, self.shipped]

    def _account(self) -> Object:
        return {"serviceAccountName": self.job.service_account} if self.job.service_account else {}
