{{- define "rules.read" -}}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
{{- end }}

{{- range .Values.readNamespaces | uniq }}
{{- include "grant" (list $ (print (include "wideName" $) ".read") . (include "rules.read" $)) }}
{{- end }}
