apiVersion: v2
name: ds-readiness-controller
description: Owns node DaemonSets, rolls them safely, and opens nodes once their pods are Ready
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
