# A node Agent that rolls by surge, so that no node is ever without one.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: agent}
    spec:
      priorityClassName: system-node-critical
      tolerations:
        - {key: example.com/gpu, operator: Exists}
      containers:
        - name: agent
          image: example.com/agent:1
          readinessProbe:
            httpGet: {path: /ready, port: 5555}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
