# Gates each new node that the objectSelector picks. Needs Kubernetes 1.36.
# Written from the chart by "make manifests", for the namespace datadog.
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: "ds-readiness-controller.datadog.gate-nodes"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    objectSelector: {"matchExpressions":[{"key":"dsreadiness.io/gate","operator":"In","values":["true"]}]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [nodes]}
  variables:
    - {name: key, expression: "string(params.?data[?'taintKey'].orValue(''))"}
    - {name: value, expression: "string(params.?data[?'taintValue'].orValue(''))"}
    - {name: effect, expression: "string(params.?data[?'taintEffect'].orValue(''))"}
    - {name: present, expression: "object.?spec.?taints.orValue([])"}
    # An invalid taint would keep the node from registering.
    - name: wanted
      expression: >-
        !format.qualifiedName().validate(variables.key).hasValue() && !format.labelValue().validate(variables.value).hasValue() &&
        variables.effect in ['NoSchedule', 'NoExecute'] && !variables.present.exists(t, t.key == variables.key)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.wanted ? [] :
          (size(variables.present) == 0 ? [JSONPatch{op: 'add', path: '/spec/taints', value: []}] : []) +
          [JSONPatch{op: 'add', path: '/spec/taints/-', value: {'key': variables.key, 'value': variables.value, 'effect': variables.effect}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: "ds-readiness-controller.datadog.gate-nodes"
  labels:
    app.kubernetes.io/name: ds-readiness-controller
    app.kubernetes.io/instance: "ds-readiness-controller"
spec:
  policyName: "ds-readiness-controller.datadog.gate-nodes"
  paramRef:
    name: "ds-readiness-controller-policy"
    namespace: "datadog"
    parameterNotFoundAction: Allow
