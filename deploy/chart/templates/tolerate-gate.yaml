{{- if .Values.policies.tolerateGate.enabled }}
{{- $name := print (include "wideName" .) ".tolerate-gate" }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
{{ include "metadata" (list . $name "") }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    namespaceSelector: {{ toJson .Values.policies.tolerateGate.namespaceSelector }}
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets]}
  matchConditions:
    # The writes that adopt and release a DaemonSet have the label on one side only.
    - name: not-managed
      expression: >-
        !('dsreadiness.io/managed' in object.metadata.?labels.orValue({})) &&
        (oldObject == null || !('dsreadiness.io/managed' in oldObject.metadata.?labels.orValue({})))
    # Handing a released DaemonSet to the controller again must not roll it.
    - name: not-released
      expression: oldObject == null || !('dsreadiness.io/released' in oldObject.metadata.?annotations.orValue({}))
    - name: not-opted-out
      expression: object.metadata.?annotations[?'dsreadiness.io/tolerate-gate'].orValue('') != 'false'
  variables:
    - name: present
      expression: object.spec.template.spec.?tolerations.orValue([])
    # An empty key would tolerate everything, and an invalid one would fail the write.
    - name: keys
      expression: >-
        params.?data[?'tolerationKeys'].orValue('').split(',').map(k, k.trim())
        .filter(k, !format.qualifiedName().validate(k).hasValue()).distinct()
    - name: missing
      expression: >-
        variables.keys.filter(k, !variables.present.exists(t, t.?key.orValue('') == k ||
        t.?key.orValue('') == '' && t.?effect.orValue('') in ['', params.data[?'taintEffect'].orValue('NoSchedule')]))
  mutations:
    # Tolerations are an atomic list, which an apply configuration would replace.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (size(variables.missing) > 0 && size(variables.present) == 0 ? [JSONPatch{op: 'add', path: '/spec/template/spec/tolerations', value: []}] : []) +
          variables.missing.map(k, JSONPatch{op: 'add', path: '/spec/template/spec/tolerations/-', value: {'key': string(k), 'operator': 'Exists'}})
---
{{ include "policyBinding" (list . $name "") }}
{{- end }}
