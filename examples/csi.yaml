# A CSI node plugin. Two copies would fight over one socket, so it does not surge.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: csi
spec:
  selector:
    matchLabels: {app: csi}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app: csi}
    spec:
      priorityClassName: system-node-critical
      tolerations:
        - {key: example.com/gpu, operator: Exists}
      containers:
        - name: plugin
          image: example.com/csi:1
          securityContext: {privileged: true}
          volumeMounts:
            - {name: registration, mountPath: /registration}
      volumes:
        - name: registration
          hostPath: {path: /var/lib/kubelet/plugins_registry}
