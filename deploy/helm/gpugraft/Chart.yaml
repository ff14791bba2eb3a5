apiVersion: v2
name: gpugraft
description: A Kubernetes DRA driver and device plugin that gives NVIDIA GPUs to containers through NRI
type: application
version: 0.1.0
appVersion: "0.1.0"
# There is no kubeVersion: the templates check it, and say what to do.
