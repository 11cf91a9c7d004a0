apiVersion: apps/v1
kind: Deployment
{{ include "metadata" (list . (include "name" .) .Release.Namespace) }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if .Values.hostNetwork }}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "name" . | quote }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        # It must start when every node is gated.
        {{- range .Values.gateKeys }}
        - {key: {{ required "gateKeys holds an empty key, which would tolerate every taint" . | quote }}, operator: Exists}
        {{- end }}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - {{ print "--configmap=" .Values.configMap | quote }}
            - {{ print "--builtin-controller=" .Values.builtinController | quote }}
            - "--metrics-bind-address=:{{ .Values.ports.metrics }}"
            - "--health-probe-bind-address=:{{ .Values.ports.health }}"
            {{- range $i, $endpoint := .Values.checkEndpoints }}
            {{- if and .url (not (regexMatch "^https?://[^/@?#$ ]+(/[^?#$ ]*)?$" .url)) }}
            {{- fail (printf "checkEndpoints[%d].url must be like https://host:port/path, with no user name, query or placeholder" $i) }}
            {{- end }}
            - {{ printf "--check-endpoint=%s=/etc/check-endpoints/%d" (required "each of checkEndpoints needs a url" .url) $i | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
            - {name: health, containerPort: {{ .Values.ports.health }}}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      {{- with .Values.checkEndpoints }}
          volumeMounts:
            {{- range $i, $endpoint := . }}
            - {name: check-endpoint-{{ $i }}, mountPath: /etc/check-endpoints/{{ $i }}, readOnly: true}
            {{- end }}
      # A missing Secret leaves its check with no answer. It must not keep the controller from opening gates.
      volumes:
        {{- range $i, $endpoint := . }}
        - name: check-endpoint-{{ $i }}
          secret: {secretName: {{ required "each of checkEndpoints needs a secret" .secret | quote }}, optional: true}
        {{- end }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "metadata" (list . (include "name" .) .Release.Namespace) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
