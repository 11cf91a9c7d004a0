apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata: {labels: {app: agent}}
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      containers:
        - name: agent
          image: fixture:1
          env: [{name: RELEASE, value: first}]
          readinessProbe:
            exec: {command: [/fixture, probe, /signals/agent]}
            periodSeconds: 1
          volumeMounts: [{name: signals, mountPath: /signals}]
      volumes: [{name: signals, hostPath: {path: /run/signals}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: csi}
spec:
  selector: {matchLabels: {app: csi}}
  template:
    metadata: {labels: {app: csi}}
    spec:
      hostNetwork: true
      containers:
        - name: csi
          image: fixture:1
          args: [csi, /signals/csi]
          env: [{name: RELEASE, value: first}]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: signals, mountPath: /signals}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
      volumes:
        - {name: signals, hostPath: {path: /run/signals}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
