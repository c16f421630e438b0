{{- $name := printf "%s-remediations" (include "paceline.name" .) -}}
# The operator carries out what a Remediation says. RBAC alone would let any wildcard role write one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [paceline.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [remediations, remediations/status]
  matchConditions:
    - name: not-the-operator
      expression: >-
        request.userInfo.username !=
        'system:serviceaccount:{{ .Release.Namespace }}:{{ include "paceline.operator" . }}'
  validations:
    - expression: request.operation == 'UPDATE' && request.?subResource.orValue('') == ''
      message: only Paceline's operator creates a Remediation or writes its status
      reason: Forbidden
    - expression: >-
        oldObject == null ||
        object.metadata.?labels[?'paceline.dev/job-uid'].orValue('') ==
        oldObject.metadata.?labels[?'paceline.dev/job-uid'].orValue('')
      message: a Remediation cannot be given to another job
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- with .Values.namespaces }}
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
  {{- end }}
