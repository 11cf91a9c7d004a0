# Another team's DaemonSet, which tolerates only the gate's exact value.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: plugin, namespace: network}
spec:
  selector: {matchLabels: {app: plugin}}
  template:
    metadata: {labels: {app: plugin}}
    spec:
      hostNetwork: true
      tolerations: [{key: agent.datadoghq.com/not-ready, value: presence}]
      containers:
        - name: plugin
          image: fixture:1
          readinessProbe:
            exec: {command: [/fixture, probe, /signals/plugin]}
            periodSeconds: 1
          volumeMounts: [{name: signals, mountPath: /signals}]
      volumes: [{name: signals, hostPath: {path: /run/signals}}]
