{{- range $role := include "fallow.deployed" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fallow.nameOf" (list $ $role) }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "fallow.labelsOf" (list $ $role) | nindent 4 }}
data:
  fallow.yaml: |
    {{- include "fallow.configOf" (list $ $role) | nindent 4 }}
{{- end }}
