{{- $name := printf "%s-aggregator" (include "paceline.name" .) -}}
{{- if .Values.aggregator.replicas }}
# A StatefulSet, so that a Fabric can name each pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.aggregator.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
      app.kubernetes.io/component: aggregator
  template:
    metadata:
      labels: {{- include "paceline.labels" . | nindent 8 }}
        app.kubernetes.io/component: aggregator
    spec:
      automountServiceAccountToken: false
      {{- include "paceline.placement" (list . .Values.aggregator) | nindent 6 }}
      {{- include "paceline.nonRoot" . | nindent 6 }}
      # Two behind one link would each have half of it.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "paceline.selector" . | nindent 18 }}
                  app.kubernetes.io/component: aggregator
      containers:
        - name: aggregator
          {{- include "paceline.image" . | nindent 10 }}
          {{- include "paceline.confinement" list | nindent 10 }}
          command:
            - paceline-agent
            - aggregate
            - --key-file=/etc/paceline/key
            - --address=0.0.0.0
            - --jobs={{ .Values.aggregator.jobs }}
            - --window={{ .Values.aggregator.window }}
            - --metrics-port=8080
          ports:
            - {name: sums, containerPort: 9420}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: sums}
            periodSeconds: 3
          resources: {{ toJson .Values.aggregator.resources }}
          volumeMounts:
            - {name: key, mountPath: /etc/paceline, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: {{ include "paceline.aggregatorSecret" . | quote }}}
{{- end }}
