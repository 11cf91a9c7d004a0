{{- if ne .Values.builtinController "present" }}
{{- $revisions := "- {apiGroups: [apps], resources: [controllerrevisions], verbs: [create, update, delete]}" }}
{{- range prepend .Values.namespaces .Release.Namespace | uniq }}
{{- include "grant" (list $ (print (include "wideName" $) ".revisions") . $revisions) }}
{{- end }}
{{- end }}
{{- if eq .Values.builtinController "auto" }}
{{- $lease := "- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kube-controller-manager], verbs: [get]}" }}
{{- include "grant" (list . (print (include "wideName" .) ".detect") "kube-system" $lease) }}
{{- end }}
