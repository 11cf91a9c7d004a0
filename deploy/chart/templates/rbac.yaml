{{- define "rules.cluster" -}}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "rules.own" -}}
{{- $cm := .Values.configMap -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote $cm }}], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ print $cm "-state" | quote }}, {{ print $cm "-policy" | quote }}], verbs: [get, list, watch, update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote $cm }}], verbs: [get, update]}
# RBAC cannot limit a create by name.
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end }}

{{- define "rules.daemons" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [podtemplates], verbs: [list, watch, create, update, delete]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch, create, patch]}
- {apiGroups: [apps], resources: [daemonsets/status], verbs: [patch]}
- {apiGroups: [apps], resources: [daemonsets/finalizers], verbs: [update]}
- {apiGroups: [apps], resources: [controllerrevisions], verbs: [list, watch]}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
{{ include "metadata" (list . (include "name" .) .Release.Namespace) }}
{{- include "grant" (list . (include "wideName" .) "" (include "rules.cluster" .)) }}
{{- include "grant" (list . (include "name" .) .Release.Namespace (include "rules.own" .)) }}
{{- range prepend .Values.namespaces .Release.Namespace | uniq }}
{{- include "grant" (list $ (print (include "wideName" $) ".daemons") . (include "rules.daemons" $)) }}
{{- end }}
