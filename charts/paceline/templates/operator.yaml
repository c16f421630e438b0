apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paceline.operator" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  # A directive has one writer, so two operators must never overlap.
  replicas: 1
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
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          {{- include "paceline.container" . | nindent 10 }}
          command:
            - paceline
            - operator
            - --tls-cert=/etc/paceline/tls.crt
            - --tls-key=/etc/paceline/tls.key
            - --agent-account={{ .Release.Namespace }}:{{ include "paceline.agent" . }}
          env:
            # Without it, kopf looks this user up in /etc/passwd, and fails.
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
      volumes:
        - name: tls
          secret: {secretName: {{ include "paceline.tlsSecret" . | quote }}}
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
  ports:
    - {name: reports, port: 443, targetPort: reports}
    - {name: metrics, port: 8080, targetPort: metrics}
