{{- if .Values.dashboardService.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fallow.nameOf" (list . "dashboard") }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "fallow.labelsOf" (list . "dashboard") | nindent 4 }}
  {{- with .Values.dashboardService.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: ClusterIP  # it speaks plain HTTP, so the way in from outside is an ingress with TLS
  publishNotReadyAddresses: true  # the pages are wanted most while a source is away
  selector: {{- include "fallow.selectorOf" (list . (eq .Values.mode "single" | ternary "single" "dashboard")) | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.dashboardService.port }}
      targetPort: dashboard
{{- end }}
