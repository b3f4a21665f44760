"""The objects of a job, in the order in which they must be created, and a runtime that many jobs can share."""

import base64
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from prebake.errors import UsageError
from prebake.identity import key_of
from prebake.kubeflow.downloads import plan_downloads
from prebake.kubeflow.job import Job, Object, Runtime, literal, to_yaml
from prebake.kubeflow.runtime import FOLDER_VARIABLES, INITIALIZERS, STEPS, Additions, memory_of, replicated_jobs
from prebake.kubeflow.shipping import Shipment
from prebake.kubeflow.trainers import trainer_command
from prebake.recipe.values import format_size

_API = "trainer.kubeflow.org/v1alpha1"
_MOST_SHIPPED = 250_000  # `kubectl apply` copies an object into an annotation, which holds 256 KiB

_warn = logging.getLogger("prebake").warning


def write_shared_runtime(runtime: Runtime) -> str:
    """A runtime for any recipe and job. It serves the whole cluster unless it has a namespace."""
    folders = {path: {"subPathExpr": f"$({variable})"} for path, variable in FOLDER_VARIABLES.items()}
    kind = "TrainingRuntime" if runtime.namespace else "ClusterTrainingRuntime"
    return to_yaml(_runtime(runtime, kind, replicated_jobs(runtime, STEPS, folders)))


def write_job(job: Job, own_runtime: Runtime | None, inputs: list[str], settings: Mapping[str, Any]) -> str:
    """A ConfigMap, a claim if one is needed, `own_runtime` unless the job uses a shared one, and a TrainJob."""
    if own_runtime and own_runtime.follow and job.torchtune:
        raise UsageError("torchtune needs a finished dataset, whose length it knows. Remove --follow.")
    shipment = Shipment(job)
    recipe = shipment.add_recipe(inputs, settings)
    screens_a_loan = recipe.decontaminate and any(source.prepared for source in recipe.sources)
    if own_runtime and own_runtime.follow and (recipe.dedupe or screens_a_loan):
        raise UsageError(
            "A trainer cannot follow a build that has dedupe, or decontaminates a prepared source. Remove --follow."
        )
    command = trainer_command(job, shipment, packed=recipe.rows.packing != "none")
    config_map, volume = _config_map(job, shipment.files)
    downloads = plan_downloads(job, shipment.dataset_paths, any(source.transform for source in recipe.sources))
    additions = Additions(job, downloads, volume, shipment.trainer_reads_s3)
    claims = [_claim(job, job.claim_name, own_runtime)] if job.claim_name and not job.claim else []
    if own_runtime:
        own_runtime = replace(own_runtime, memory=memory_of(own_runtime, recipe.unit_size))
    runtimes = [_own_runtime(own_runtime, additions)] if own_runtime else []
    return to_yaml(config_map, *claims, *runtimes, _train_job(job, command, additions))


def _object(owner: Job | Runtime, api: str, kind: str, name: str, **labels: str) -> Object:
    place = {"namespace": owner.namespace} if owner.namespace else {}
    labels = {"app.kubernetes.io/name": "prebake", "app.kubernetes.io/instance": owner.name, **labels}
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, **place, "labels": labels}}


def _config_map(job: Job, shipped: dict[str, bytes]) -> tuple[Object, Object]:
    """The ConfigMap and its volume. It is named by its content, so a new recipe never reaches a running job."""
    content: dict[str, dict[str, str]] = {}
    items = []
    for number, (path, data) in enumerate(shipped.items()):
        key = f"{number}-" + re.sub(r"[^A-Za-z0-9_.-]", "-", os.path.basename(path))[-200:]
        items.append({"key": key, "path": path})
        try:
            content.setdefault("data", {})[key] = data.decode()
        except UnicodeDecodeError:
            content.setdefault("binaryData", {})[key] = base64.b64encode(data).decode()
    if (size := len(json.dumps(content))) > _MOST_SHIPPED:
        raise UsageError(
            f"The recipe, its transforms and the trainer's files take {format_size(size)}, and a ConfigMap is good for "
            f"{format_size(_MOST_SHIPPED)}.\nPut the large ones into the images, and list paths by glob."
        )
    name = f"{job.name}-{key_of(content)[:10]}"
    volume = {"name": "shipped", "configMap": {"name": name, "items": items}}
    return {**_object(job, "v1", "ConfigMap", name), "immutable": True, **content}, volume


def _claim(job: Job, name: str, runtime: Runtime | None) -> Object:
    """The job's PersistentVolumeClaim. It has no owner, since one from the runtime's template dies with the job."""
    many = job.read_write_many or job.nodes > 1 or (runtime is not None and (runtime.parts > 1 or runtime.follow))
    if many and not job.storage_class:
        _warn(
            f"The claim {name} must be ReadWriteMany, which most default storage classes are not: it would stay "
            "Pending. Pass a --storage-class that is, or a --claim that exists."
        )
    if many and runtime and not runtime.group:
        _warn(
            "Most drivers do not apply fsGroup to a ReadWriteMany volume, and the prepare pods are not root. "
            "Pass the --group that may write to yours, or --group none on OpenShift."
        )
    spec = {
        "accessModes": ["ReadWriteMany" if many else "ReadWriteOnce"],
        **({"storageClassName": job.storage_class} if job.storage_class else {}),
        "resources": {"requests": {"storage": job.storage}},
    }
    return {**_object(job, "v1", "PersistentVolumeClaim", name), "spec": spec}


def _own_runtime(runtime: Runtime, additions: Additions) -> Object:
    """A runtime for one job, with only the steps and mounts that this job needs."""
    steps = [step for step, path in INITIALIZERS.items() if path in additions.downloads]
    steps += ["prepare", "finish", "node"] if runtime.parts > 1 else ["prepare", "node"]
    jobs = replicated_jobs(runtime, steps, {path: {"subPath": folder} for path, folder in additions.folders().items()})
    for replicated_job in jobs:
        additions.write_into(replicated_job)
    return _runtime(runtime, "TrainingRuntime", jobs, additions.job.nodes)


def _runtime(runtime: Runtime, kind: str, jobs: list[Object], nodes: int = 1) -> Object:
    spec = {"mlPolicy": {"numNodes": nodes, "torch": {}}, "template": {"spec": {"replicatedJobs": jobs}}}
    return {**_object(runtime, _API, kind, runtime.name, **{"trainer.kubeflow.org/framework": "torch"}), "spec": spec}


def _train_job(job: Job, command: list[str], additions: Additions) -> Object:
    trainer: Object = {
        "command": command,
        **({"args": [literal(word) for word in job.args]} if job.args else {}),
        "numNodes": job.nodes,
        **({"resourcesPerNode": {"limits": {"nvidia.com/gpu": job.gpus}}} if job.gpus else {}),
    }
    namespaced, _, name = (job.runtime or f"trainingruntime/{job.name}").rpartition("/")
    kind = "TrainingRuntime" if namespaced else "ClusterTrainingRuntime"
    spec = {"runtimeRef": {"apiGroup": "trainer.kubeflow.org", "kind": kind, "name": name}, "trainer": trainer}
    if job.runtime:
        trainer |= {"image": job.trainer_image} if job.trainer_image else {}
        trainer["env"] = additions.shared_variables("node")
        spec |= {"initializer": additions.initializer(), **additions.overrides(STEPS)}
    return {**_object(job, _API, "TrainJob", job.job or job.name), "spec": spec}
