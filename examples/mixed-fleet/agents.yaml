# One Agent for each operating system. docs/gate.md explains config.yaml beside this file.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
    spec:
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: agent
          image: example.com/agent:1
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent-windows
spec:
  selector:
    matchLabels: {app: agent-windows}
  template:
    metadata:
      labels: {app: agent-windows}
    spec:
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: windows}
      containers:
        - name: agent
          image: example.com/agent-windows:1
