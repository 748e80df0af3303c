apiVersion: v2
name: earmark
description: A Kubernetes control plane for GPU inference fleets that spends reserved capacity first
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
