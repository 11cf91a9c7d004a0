{{- if .Values.policies.confineNodeWrites }}
{{- $allowRegate := eq (toString .Values.allowRegate) "true" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "metadata" (list . (include "wideName" .) "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "name" . }}'
  variables:
    # Not from the parameter ConfigMap, which the controller itself writes.
    - {name: gates, expression: {{ toJson .Values.gateKeys | quote }}}
    - {name: before, expression: "oldObject.spec.?taints.orValue([])"}
    - {name: after, expression: "object.spec.?taints.orValue([])"}
    - {name: notesBefore, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: notesAfter, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        variables.after == variables.before ||
        {{- if $allowRegate }}
        variables.gates.exists(gate, variables.before == variables.after.filter(t, t.key != gate || t.effect != 'NoSchedule')) ||
        {{- end }}
        variables.gates.exists(gate, variables.after == variables.before.filter(t, t.key != gate))
      message: >-
        the controller may remove its gate and change no other taint; if gate.taint has a new key, add that to the chart's gateKeys
        {{- if not $allowRegate }}, and for gate.regate set allowRegate{{ end }}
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
{{ include "metadata" (list . (include "wideName" .) "") }}
spec:
  policyName: {{ include "wideName" . | quote }}
  validationActions: [Deny]
{{- end }}
