apiVersion: v1
kind: ConfigMap
metadata:
  name: web-4235f1a983
  labels:
    app.kubernetes.io/name: prebake
    app.kubernetes.io/instance: web
immutable: true
data:
  0-recipe.yaml: |
    tokenizer: openai-community/gpt2
    unit_size: 67108864
    sources:
    - name: data
      paths:
      - s3://corpus/web/*.parquet
    shuffle_window: 10000000000
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: web
  labels:
    app.kubernetes.io/name: prebake
    app.kubernetes.io/instance: web
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 16
    torch: {}
  template:
    spec:
      replicatedJobs:
      - name: prepare
        replicas: 1
        template:
          spec:
            completionMode: Indexed
            parallelism: 32
            completions: 32
            backoffLimitPerIndex: 2
            maxFailedIndexes: 0
            podFailurePolicy:
              rules:
              - action: Ignore
                onPodConditions:
                - type: DisruptionTarget
                  status: 'True'
              - action: FailJob
                onExitCodes:
                  operator: In
                  values:
                  - 2
            template:
              spec:
                containers:
                - name: prepare
                  image: registry.example.com/prebake:1
                  command:
                  - prebake
                  - prepare
                  - /etc/prebake/recipe.yaml
                  - -o
                  - s3://corpus/tokens/web
                  - --workers
                  - "8"
                  - --part
                  - auto
                  env:
                  - name: HOME
                    value: /tmp
                  - name: JOB_COMPLETIONS
                    value: "32"
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ACCESS_TOKEN
                        optional: true
                  - name: AWS_ENDPOINT_URL
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ENDPOINT
                        optional: true
                  - name: AWS_ACCESS_KEY_ID
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ACCESS_KEY_ID
                        optional: true
                  - name: AWS_SECRET_ACCESS_KEY
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: SECRET_ACCESS_KEY
                        optional: true
                  - name: AWS_DEFAULT_REGION
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: REGION
                        optional: true
                  resources:
                    requests:
                      cpu: "8"
                      memory: 16Gi
                    limits:
                      cpu: "8"
                      memory: 16Gi
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 65532
                    allowPrivilegeEscalation: false
                    readOnlyRootFilesystem: true
                    capabilities:
                      drop:
                      - ALL
                    seccompProfile:
                      type: RuntimeDefault
                  volumeMounts:
                  - name: shipped
                    mountPath: /etc/prebake
                    readOnly: true
                  - name: tmp
                    mountPath: /tmp
                volumes:
                - name: shipped
                  configMap:
                    name: web-4235f1a983
                    items:
                    - key: 0-recipe.yaml
                      path: recipe.yaml
                - name: tmp
                  emptyDir: {}
                restartPolicy: Never
      - name: finish
        replicas: 1
        dependsOn:
        - name: prepare
          status: Complete
        template:
          spec:
            completionMode: Indexed
            parallelism: 1
            completions: 1
            backoffLimitPerIndex: 2
            maxFailedIndexes: 0
            podFailurePolicy:
              rules:
              - action: Ignore
                onPodConditions:
                - type: DisruptionTarget
                  status: 'True'
              - action: FailJob
                onExitCodes:
                  operator: In
                  values:
                  - 2
            template:
              spec:
                containers:
                - name: finish
                  image: registry.example.com/prebake:1
                  command:
                  - prebake
                  - prepare
                  - /etc/prebake/recipe.yaml
                  - -o
                  - s3://corpus/tokens/web
                  - --workers
                  - "8"
                  env:
                  - name: HOME
                    value: /tmp
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ACCESS_TOKEN
                        optional: true
                  - name: AWS_ENDPOINT_URL
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ENDPOINT
                        optional: true
                  - name: AWS_ACCESS_KEY_ID
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ACCESS_KEY_ID
                        optional: true
                  - name: AWS_SECRET_ACCESS_KEY
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: SECRET_ACCESS_KEY
                        optional: true
                  - name: AWS_DEFAULT_REGION
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: REGION
                        optional: true
                  resources:
                    requests:
                      cpu: "8"
                      memory: 16Gi
                    limits:
                      cpu: "8"
                      memory: 16Gi
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 65532
                    allowPrivilegeEscalation: false
                    readOnlyRootFilesystem: true
                    capabilities:
                      drop:
                      - ALL
                    seccompProfile:
                      type: RuntimeDefault
                  volumeMounts:
                  - name: shipped
                    mountPath: /etc/prebake
                    readOnly: true
                  - name: tmp
                    mountPath: /tmp
                volumes:
                - name: shipped
                  configMap:
                    name: web-4235f1a983
                    items:
                    - key: 0-recipe.yaml
                      path: recipe.yaml
                - name: tmp
                  emptyDir: {}
                restartPolicy: Never
      - name: node
        replicas: 1
        dependsOn:
        - name: prepare
          status: Complete
        - name: finish
          status: Complete
        template:
          metadata:
            labels:
              trainer.kubeflow.org/trainjob-ancestor-step: trainer
          spec:
            template:
              spec:
                containers:
                - name: node
                  image: registry.example.com/trainer:1
                  env:
                  - name: PREBAKE_DATA
                    value: s3://corpus/tokens/web
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ACCESS_TOKEN
                        optional: true
                  - name: AWS_ENDPOINT_URL
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ENDPOINT
                        optional: true
                  - name: AWS_ACCESS_KEY_ID
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: ACCESS_KEY_ID
                        optional: true
                  - name: AWS_SECRET_ACCESS_KEY
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: SECRET_ACCESS_KEY
                        optional: true
                  - name: AWS_DEFAULT_REGION
                    valueFrom:
                      secretKeyRef:
                        name: corpus
                        key: REGION
                        optional: true
                  volumeMounts:
                  - name: shipped
                    mountPath: /etc/prebake
                    readOnly: true
                  - name: shm
                    mountPath: /dev/shm
                volumes:
                - name: shipped
                  configMap:
                    name: web-4235f1a983
                    items:
                    - key: 0-recipe.yaml
                      path: recipe.yaml
                - name: shm
                  emptyDir:
                    medium: Memory
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: web
  labels:
    app.kubernetes.io/name: prebake
    app.kubernetes.io/instance: web
spec:
  runtimeRef:
    apiGroup: trainer.kubeflow.org
    kind: TrainingRuntime
    name: web
  trainer:
    command:
    - torchrun
    - /app/train.py
    numNodes: 16
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
