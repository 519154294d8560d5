{{- $it := list . "metrics" }}
{{- $labels := include "fallow.labelsOf" $it | fromYaml }}
{{- $ports := include "fallow.portsOf" (list . (eq .Values.mode "single" | ternary "single" "dcgm")) | fromJsonArray }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fallow.nameOf" $it }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the alerts are about pods that are not ready
  selector: {{- include "fallow.selector" . | nindent 4 }}
  ports:
    {{- range $index, $port := $ports }}
    - name: {{ $port }}
      port: {{ add 8471 $index }}
      targetPort: {{ $port }}
    {{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "fallow.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fallow.selectorOf" $it | nindent 6 }}
  endpoints:
    {{- range $ports }}
    - port: {{ . }}
      interval: {{ $.Values.serviceMonitor.interval }}
      honorLabels: true  # keeps Fallow's `cluster` label
    {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "fallow.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.prometheusRule.labels $labels | toYaml | nindent 4 }}
spec:
  {{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
  groups: {{- required "files/alerts.yaml must be a link to compose/prometheus/alerts.yaml." $groups | toYaml | nindent 4 }}
{{- end }}
