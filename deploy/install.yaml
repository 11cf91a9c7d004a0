# The controller, its permissions and the policy that confines them.
# Written from the chart by "make manifests", for the namespace datadog.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "ds-readiness-controller"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: ds-readiness-controller
      app.kubernetes.io/instance: "ds-readiness-controller"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "ds-readiness-controller"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "ds-readiness-controller.datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "ds-readiness-controller.datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "ds-readiness-controller.datadog"}
subjects:
  - {kind: ServiceAccount, name: "ds-readiness-controller", namespace: "datadog"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "ds-readiness-controller"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["ds-readiness-controller"], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["ds-readiness-controller-state", "ds-readiness-controller-policy"], verbs: [get, list, watch, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: ["ds-readiness-controller"], verbs: [get, update]}
  # RBAC cannot limit a create by name.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "ds-readiness-controller.datadog.daemons"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [apps], resources: [daemonsets/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [daemonsets/finalizers], verbs: [update]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "ds-readiness-controller"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "ds-readiness-controller"}
subjects:
  - {kind: ServiceAccount, name: "ds-readiness-controller", namespace: "datadog"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "ds-readiness-controller.datadog.daemons"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "ds-readiness-controller.datadog.daemons"}
subjects:
  - {kind: ServiceAccount, name: "ds-readiness-controller", namespace: "datadog"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "ds-readiness-controller"
  namespace: "datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: ds-readiness-controller
      app.kubernetes.io/instance: "ds-readiness-controller"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ds-readiness-controller
        app.kubernetes.io/instance: "ds-readiness-controller"
    spec:
      serviceAccountName: "ds-readiness-controller"
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        # It must start when every node is gated.
        - {key: "agent.datadoghq.com/not-ready", operator: Exists}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: ds-readiness-controller
              app.kubernetes.io/instance: "ds-readiness-controller"
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: "ds-readiness-controller:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - "--configmap=ds-readiness-controller"
            - "--builtin-controller=present"
            - "--metrics-bind-address=:8080"
            - "--health-probe-bind-address=:8081"
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "ds-readiness-controller.datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:datadog:ds-readiness-controller'
  variables:
    # Not from the parameter ConfigMap, which the controller itself writes.
    - {name: gates, expression: "[\"agent.datadoghq.com/not-ready\"]"}
    - {name: before, expression: "oldObject.spec.?taints.orValue([])"}
    - {name: after, expression: "object.spec.?taints.orValue([])"}
    - {name: notesBefore, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: notesAfter, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        variables.after == variables.before ||
        variables.gates.exists(gate, variables.after == variables.before.filter(t, t.key != gate))
      message: >-
        the controller may remove its gate and change no other taint; if gate.taint has a new key, add that to the chart's gateKeys, and for gate.regate set allowRegate
    - expression: >-
        variables.notesAfter.all(k, k.startsWith('dsreadiness.io/') || k in variables.notesBefore && variables.notesBefore[k] == variables.notesAfter[k]) &&
        variables.notesBefore.all(k, k.startsWith('dsreadiness.io/') || k in variables.notesAfter)
      message: the controller may change only its own annotations
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.spec.?unschedulable == oldObject.spec.?unschedulable &&
        object.spec.?providerID == oldObject.spec.?providerID &&
        object.spec.?podCIDRs == oldObject.spec.?podCIDRs
      message: the controller may change nothing of a node but its gate and its own annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "ds-readiness-controller.datadog"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
spec:
  policyName: "ds-readiness-controller.datadog"
  validationActions: [Deny]
