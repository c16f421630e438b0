{{- $steers := .Values.drivers.linux.enabled -}}
# The agent has no rights in the API. Its token only tells the operator which node is speaking.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "paceline.agent" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "paceline.agent" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  # One node at a time would take a day on a large cluster. No job waits for an agent.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 10%}}
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels: {{- include "paceline.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: {{ include "paceline.agent" . }}
      {{- include "paceline.placement" (list . .Values.agent) | nindent 6 }}
      # The node's NICs show only in its own network namespace.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext:
        # A capability takes effect only for root.
        runAsNonRoot: {{ not $steers }}
        runAsUser: {{ ternary 0 65532 $steers }}
        # Group 0 may enter the kubelet's folders. That needs no capability.
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          {{- include "paceline.image" . | nindent 10 }}
          {{- include "paceline.confinement" (ternary (list "NET_ADMIN") list $steers) | nindent 10 }}
          command:
            - paceline-agent
            - run
            - --operator-url=https://{{ include "paceline.host" . }}
            - --ca-file=/etc/paceline/ca.crt
            - --token-file=/etc/paceline/token
            - --pods-dir=/pods
            - --metrics-address=$(NODE_IP)
            - --metrics-port={{ .Values.agent.metricsPort }}
            {{- if $steers }}
            - --routes-dir=/routes
            {{- end }}
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: {{ .Values.agent.metricsPort }}}
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: credentials, mountPath: /etc/paceline, readOnly: true}
            # Writable, to free what has been read. Memory volumes show only with propagation.
            - {name: pods, mountPath: /pods, mountPropagation: HostToContainer}
            {{- if $steers }}
            - {name: routes, mountPath: /routes}
            {{- end }}
      volumes:
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: paceline.dev, expirationSeconds: 3600}
              - secret:
                  name: {{ include "paceline.tlsSecret" . }}
                  items: [{key: ca.crt, path: ca.crt}]
        - name: pods
          hostPath:
            path: {{ printf "%s/pods" .Values.agent.kubeletDir | clean | quote }}
            type: Directory
        {{- if $steers }}
        # It outlasts the pod, and ends with the boot, as the routes do.
        - name: routes
          hostPath: {path: /run/paceline, type: DirectoryOrCreate}
        {{- end }}
