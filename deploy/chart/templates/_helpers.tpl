{{- define "name" -}}
{{ .Release.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Cluster-wide objects, and those in other namespaces, must not clash between releases. */}}
{{- define "wideName" -}}
{{ include "name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "selector" -}}
app.kubernetes.io/name: ds-readiness-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* metadata takes the root, a name, and a namespace or "". */}}
{{- define "metadata" -}}
metadata:
  name: {{ index . 1 | quote }}
  {{- with index . 2 }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "selector" (first .) | nindent 4 }}
{{- end }}

{{/* grant takes the root, a name, a namespace or "" for the cluster, and rules. */}}
{{- define "grant" -}}
{{- $root := first . }}
{{- $kind := empty (index . 2) | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "metadata" . }}
rules:
  {{- index . 3 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 1 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "name" $root | quote }}, namespace: {{ quote $root.Release.Namespace }}}
{{- end }}

{{- define "policyBinding" -}}
{{- $root := first . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
{{ include "metadata" . }}
spec:
  policyName: {{ index . 1 | quote }}
  paramRef:
    name: {{ print $root.Values.configMap "-policy" | quote }}
    namespace: {{ quote $root.Release.Namespace }}
    parameterNotFoundAction: Allow
{{- end }}
