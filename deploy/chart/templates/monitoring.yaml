{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
{{ include "metadata" (list . (include "name" .) .Release.Namespace) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "metadata" (list . (include "name" .) .Release.Namespace) }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "metadata" (list . (include "name" .) .Release.Namespace) }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
