# What --builtin-controller=auto or absent needs besides install.yaml.
# Written from the chart by "make manifests", for the namespace datadog.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "ds-readiness-controller.datadog.revisions"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
rules:
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "ds-readiness-controller.datadog.detect"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kube-controller-manager], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "ds-readiness-controller.datadog.revisions"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "ds-readiness-controller.datadog.revisions"}
subjects:
  - {kind: ServiceAccount, name: "ds-readiness-controller", namespace: "datadog"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "ds-readiness-controller.datadog.detect"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "ds-readiness-controller.datadog.detect"}
subjects:
  - {kind: ServiceAccount, name: "ds-readiness-controller", namespace: "datadog"}
