{{- range $role := include "fallow.deployed" . | fromJsonArray }}
{{- $storage := (get $.Values.roles $role).storage }}
{{- if and $storage (not $storage.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "fallow.nameOf" (list $ $role) }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "fallow.labelsOf" (list $ $role) | nindent 4 }}
  {{- if eq $role "single" }}
  annotations:
    helm.sh/resource-policy: keep  # it holds the ledger
  {{- end }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $storage.size }}
{{- end }}
{{- end }}
