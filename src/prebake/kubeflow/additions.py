"""What one job adds to the steps of a runtime: variables, volumes and a service account.

They are written into a runtime of the job's own, or carried by a TrainJob that uses a shared runtime.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from prebake.identity import key_of
from prebake.kubeflow.downloads import Download
from prebake.kubeflow.job import DATASET, MODEL, OUTPUT, TOKENS, Job, Object
from prebake.kubeflow.runtime import FOLDER_VARIABLES, INITIALIZERS, WORKSPACE
from prebake.kubeflow.text import literal

# The Secret has the initializers' keys. prebake's libraries know them under other names.
_HUB_KEYS = {"ACCESS_TOKEN": "HF_TOKEN"}
_S3_KEYS = {
    "ENDPOINT": "AWS_ENDPOINT_URL",
    "ACCESS_KEY_ID": "AWS_ACCESS_KEY_ID",
    "SECRET_ACCESS_KEY": "AWS_SECRET_ACCESS_KEY",
    "REGION": "AWS_DEFAULT_REGION",
}


@dataclass(frozen=True)
class Additions:
    """A job's additions. `downloads` are listed by the path that they fill. `shipped` is the ConfigMap's volume."""

    job: Job
    downloads: Mapping[str, Download]
    shipped: Object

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
            keys = {**_HUB_KEYS, **(_S3_KEYS if self.job.bucket or step != "node" else {})}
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
