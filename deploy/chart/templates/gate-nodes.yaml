{{- if .Values.policies.gateNodes.enabled }}
{{- $name := print (include "wideName" .) ".gate-nodes" }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
{{ include "metadata" (list . $name "") }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    objectSelector: {{ toJson (.Values.policies.gateNodes.nodeSelector | default dict) }}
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
{{ include "policyBinding" (list . $name "") }}
{{- end }}
