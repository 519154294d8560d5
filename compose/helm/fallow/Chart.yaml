apiVersion: v2
name: fallow
description: Accounts for every GPU-second in a Kubernetes cluster.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [gpu, cost, dcgm, finops]
