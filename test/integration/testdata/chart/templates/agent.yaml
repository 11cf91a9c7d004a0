apiVersion: v1
kind: Secret
metadata: {name: agent-key}
stringData: {key: example}
{{- if .Values.daemonSet }}
---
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
      containers:
        - {name: agent, image: "agent:{{ .Values.tag }}"}
{{- end }}
