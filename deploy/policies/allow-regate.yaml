# Replaces the Node policy of install.yaml with the one that gate.regate needs.
# Written from the chart by "make manifests", for the namespace datadog.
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
        variables.gates.exists(gate, variables.before == variables.after.filter(t, t.key != gate || t.effect != 'NoSchedule')) ||
        variables.gates.exists(gate, variables.after == variables.before.filter(t, t.key != gate))
      message: >-
        the controller may remove its gate and change no other taint; if gate.taint has a new key, add that to the chart's gateKeys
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
