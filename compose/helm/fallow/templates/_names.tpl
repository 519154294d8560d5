{{/*
Names and labels. A template here or beside it that is about one role takes (list $ ROLE).
*/}}

{{/* It always holds "fallow", which the alert rules look for in the scrape job's name. */}}
{{- define "fallow.name" -}}
{{ if not (hasPrefix "fallow" .Release.Name) }}fallow-{{ end }}{{ .Release.Name | replace "." "-" }}
{{- end }}

{{- define "fallow.nameOf" -}}
{{- $ := first . }}{{ $role := last . -}}
{{ include "fallow.name" $ }}{{ if ne $role "single" }}-{{ $role }}{{ end }}
{{- end }}

{{/*
A pod has one account. So once the reaper is switched on, the single pod moves to the reaper's account, and
that takes over its reading too. No other account is ever given a right to write.
*/}}
{{- define "fallow.accountOf" -}}
{{- $ := first . }}{{ $role := last . }}
{{- if eq $.Values.mode "single" }}{{ $role = include "fallow.actsIn" $ | empty | ternary "single" "reaper" }}{{ end }}
{{- include "fallow.nameOf" (list $ $role) }}
{{- end }}

{{- define "fallow.selector" -}}
app.kubernetes.io/name: fallow
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fallow.selectorOf" -}}
{{ include "fallow.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fallow.labelsOf" -}}
{{- $ := first . -}}
{{ include "fallow.selectorOf" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}
