image:
  # Where you pushed the archive that `make image` writes.
  repository: ds-readiness-controller
  tag: "" # empty means the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The ConfigMap, in the release's namespace. The chart does not create it.
configMap: ds-readiness-controller
# Namespaces with managed DaemonSets, besides the release's own. Each must exist.
namespaces: []
# Namespaces with other teams' DaemonSets that gate.rules names. The controller may
# read pods and DaemonSets there, and write nothing. Each must exist.
readNamespaces: []
# The key of gate.taint in the ConfigMap. The controller tolerates these taints,
# and may remove no other. List two while you move from one key to another.
gateKeys:
  - agent.datadoghq.com/not-ready
# Lets the controller put a gate with the effect NoSchedule back on a node, which gate.regate needs.
allowRegate: false
# present, absent or auto: whether Kubernetes' own DaemonSet controller runs.
builtinController: present
# Addresses that rollout.checks may ask with credentials or a CA. No other address gets them. Each
# Secret is in the release's namespace, and has any of token, username, password, ca.crt, tls.crt and tls.key.
checkEndpoints: []
#  - {url: "https://prometheus.monitoring:9091", secret: prometheus-access}

replicas: 2
priorityClassName: system-cluster-critical
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
# Set this if no pod network is up until a gate has opened.
hostNetwork: false
ports: {metrics: 8080, health: 8081}
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
podAnnotations: {}
extraArgs: []

policies:
  # Lets the controller's ServiceAccount do nothing to a Node but remove the gate, or as allowRegate says.
  confineNodeWrites: true
  # The next two need Kubernetes 1.36.
  # Adds the gate's toleration to other DaemonSets, which roll on their next write.
  tolerateGate:
    enabled: false
    namespaceSelector: {}
  # Puts the gate on each new Node that the selector picks; null picks all.
  gateNodes:
    enabled: false
    nodeSelector:
      matchExpressions:
        - {key: dsreadiness.io/gate, operator: In, values: ["true"]}

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
