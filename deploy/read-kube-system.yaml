# Lets gate.rules name DaemonSets in kube-system. For another namespace, replace that name.
# Written from the chart by "make manifests", for the namespace datadog.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "ds-readiness-controller.datadog.read"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "ds-readiness-controller.datadog.read"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "ds-readiness-controller.datadog.read"}
subjects:
  - {kind: ServiceAccount, name: "ds-readiness-controller", namespace: "datadog"}
