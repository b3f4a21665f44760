"""Manifests for Kubeflow Trainer v2, in which CPU pods prepare the data before the trainer starts."""
