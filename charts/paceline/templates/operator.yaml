{{- $remote := pick .Values.drivers "frr" "webhook" -}}
{{- $standby := gt (int .Values.operator.replicas) 1 -}}
{{- if and $standby .Values.recordings.volume.enabled (not .Values.recordings.volume.existingClaim) }}
{{- fail "operator.replicas above 1 cannot share the chart's own volume. Set recordings.volume.existingClaim to a ReadWriteMany claim, or leave recordings.volume off." }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paceline.operator" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas | default 1 }}
  # The first release holds no Lease, so an upgrade or a rollback must not overlap with it.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels: {{- include "paceline.labels" . | nindent 8 }}
        app.kubernetes.io/component: operator
    spec:
      serviceAccountName: {{ include "paceline.operator" . }}
      {{- include "paceline.operatorPod" . | nindent 6 }}
      {{- if $standby }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "paceline.selector" . | nindent 14 }}
              app.kubernetes.io/component: operator
      {{- end }}
      containers:
        - name: operator
          {{- include "paceline.image" . | nindent 10 }}
          {{- include "paceline.confinement" list | nindent 10 }}
          command:
            - paceline
            - operator
            - --tls-cert=/etc/paceline/tls.crt
            - --tls-key=/etc/paceline/tls.key
            - --agent-account={{ .Release.Namespace }}:{{ include "paceline.agent" . }}
            - --lease={{ include "paceline.operator" . }}
            {{- if $standby }}
            - --label-leader
            {{- end }}
            {{- range .Values.namespaces }}
            - --watch={{ . }}
            {{- end }}
            {{- if not .Values.primary }}
            - --no-fabrics
            {{- end }}
            - {{ printf "--library-image=%s" (include "paceline.imageName" .) | quote }}
            {{- if .Values.instrument }}
            - --instrument
            {{- end }}
            - --aggregator-key=/etc/paceline-aggregator/key
            - --recordings=/var/lib/paceline
            {{- if or .Values.recordings.volume.enabled .Values.recordings.volume.existingClaim }}
            - --recordings-last
            {{- end }}
            - --recordings-mib={{ int .Values.recordings.totalMiB }}
            - --recordings-job-mib={{ int .Values.recordings.jobMiB }}
            - --breaker-minutes={{ .Values.breaker.windowMinutes }}
            - --breaker-jobs={{ .Values.breaker.degradedJobs }}
            - --breaker-percent={{ .Values.breaker.degradedPercent }}
            - --breaker-reverts={{ .Values.breaker.reverts }}
            {{- with .Values.prometheus }}{{ if .url }}
            - {{ printf "--prometheus-url=%s" .url | quote }}
            - --prometheus-credentials=/etc/paceline-prometheus
            - --prometheus-timeout={{ .timeoutSeconds }}
            {{- end }}{{ end }}
            {{- range $name, $driver := $remote }}{{ if $driver.enabled }}
            - --{{ $name }}-credentials=/etc/paceline-{{ $name }}
            {{- end }}{{ end }}
            {{- range .Values.drivers.frr.allow }}
            - {{ printf "--frr-allow=%s" . | quote }}
            {{- end }}
          env:
            # AsyncSSH needs a temporary folder. It and kopf fail to find this user in /etc/passwd.
            - {name: USER, value: paceline}
            - {name: HOME, value: /scratch}
            - {name: TMPDIR, value: /scratch}
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: reports, containerPort: 8443}
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.operator.resources }}
          volumeMounts:
            - {name: tls, mountPath: /etc/paceline, readOnly: true}
            - {name: scratch, mountPath: /scratch}
            - {name: recordings, mountPath: /var/lib/paceline}
            - {name: prometheus, mountPath: /etc/paceline-prometheus, readOnly: true}
            - {name: aggregator, mountPath: /etc/paceline-aggregator, readOnly: true}
            {{- range $name, $driver := $remote }}{{ if $driver.enabled }}
            - {name: {{ $name }}, mountPath: /etc/paceline-{{ $name }}, readOnly: true}
            {{- end }}{{ end }}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 16Mi}}
        - name: recordings
          {{- with .Values.recordings.volume }}
          {{- if or .enabled .existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .existingClaim | default (printf "%s-recordings" (include "paceline.name" $)) }}
          {{- else }}
          emptyDir: {sizeLimit: {{ include "paceline.recordingsSize" $ }}}
          {{- end }}
          {{- end }}
        - name: prometheus
          secret: {secretName: {{ quote .Values.prometheus.secret }}, optional: true}
        - name: tls
          secret: {secretName: {{ include "paceline.tlsSecret" . | quote }}}
        # Optional, so that a missing one is a Fabric's condition and does not stop the operator.
        - name: aggregator
          secret: {secretName: {{ include "paceline.aggregatorSecret" . | quote }}, optional: true}
        {{- range $name, $driver := $remote }}{{ if $driver.enabled }}
        - name: {{ $name }}
          secret: {secretName: {{ $driver.secret | quote }}, optional: true}
        {{- end }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "paceline.operator" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  selector: {{- include "paceline.selector" . | nindent 4 }}
    app.kubernetes.io/component: operator
    {{- if $standby }}
    paceline.dev/leader: {{ include "paceline.operator" . }}
    {{- end }}
  ports:
    - {name: reports, port: 443, targetPort: reports}
    - {name: metrics, port: 8080, targetPort: metrics}
---
# The operators fill it in. It is here so that it goes with the release.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ include "paceline.operator" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
