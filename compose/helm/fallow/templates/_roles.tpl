{{/*
Which roles run, and what each is given. Lists come as JSON.
*/}}

{{/* The same that `fallow run` would choose. */}}
{{- define "fallow.roles" -}}
{{- $config := .Values.config }}
{{- $roles := list "kubernetes" "dcgm" "worker" "ledger" }}
{{- if kindIs "map" $config.karpenter }}{{ $roles = append $roles "karpenter" }}{{ end }}
{{- if $config.policies }}{{ $roles = append $roles "reaper" }}{{ end }}
{{- if include "fallow.secretsUnder" (list . "chat.") | or $config.chat }}{{ $roles = append $roles "chat" }}{{ end }}
{{- if dig "dashboard" "enabled" true $config }}{{ $roles = append $roles "dashboard" }}{{ end }}
{{- toJson $roles }}
{{- end }}

{{/* The keys of `roles` that get a Deployment. */}}
{{- define "fallow.deployed" -}}
{{ eq .Values.mode "single" | ternary (list "single" | toJson) (include "fallow.roles" .) }}
{{- end }}

{{/* Where the reaper is switched on, in words. Empty in a dry run. */}}
{{- define "fallow.actsIn" -}}
{{- $reaper := .Values.config.reaper | default dict }}
{{- $places := $reaper.namespaces | default list | uniq }}
{{- if $reaper.namespace_selector }}{{ $places = append $places "what its namespace_selector matches" }}{{ end }}
{{- if .Values.config.policies }}{{ join ", " $places }}{{ end }}
{{- end }}

{{/* Empty if no key of `secrets` starts so. */}}
{{- define "fallow.secretsUnder" -}}
{{- $ := first . }}{{ $prefix := last . }}
{{- range keys $.Values.secrets }}{{ if hasPrefix $prefix . }}yes{{ end }}{{ end }}
{{- end }}

{{/* `pod`, with the role's own values on top. */}}
{{- define "fallow.valuesOf" -}}
{{- $ := first . }}{{ $own := get $.Values.roles (last .) }}
{{- $values := mergeOverwrite (deepCopy $.Values.pod) (deepCopy $own) }}
{{- range list "tolerations" "env" "volumes" "volumeMounts" }}
  {{- $_ := concat (get $.Values.pod . | default list) (get $own . | default list) | set $values . }}
{{- end }}
{{- toJson $values }}
{{- end }}

{{/* The sections of the config whose secrets it gets. The reaper must know that there is a chat to wait for. */}}
{{- define "fallow.secretSectionsOf" -}}
{{- $own := dict
  "single" (list "dcgm" "ledger" "chat" "dashboard")
  "dcgm" (list "dcgm")
  "ledger" (list "ledger")
  "reaper" (list "chat")
  "chat" (list "chat")
  "dashboard" (list "ledger" "dashboard") }}
{{- append (get $own (last .) | default list) "kafka" | toJson }}
{{- end }}

{{/* It lacks the parts that are not valid without secrets that the role does not get. */}}
{{- define "fallow.configOf" -}}
{{- $ := first . }}{{ $role := last . }}
{{- $sections := include "fallow.secretSectionsOf" . | fromJsonArray }}
{{- $config := deepCopy $.Values.config }}
{{- $dashboard := $config.dashboard | default dict }}
{{- if has "dashboard" $sections }}
  {{- $host := $.Values.dashboardService.enabled | ternary $.Values.listenAddress "127.0.0.1" }}
  {{- $_ := printf "%s:8470" $host | set $dashboard "listen" }}
  {{- if $.Values.dashboardService.enabled }}{{ $_ := set $dashboard "anonymous" "none" }}{{ end }}
  {{- if and $config.chat (not (has "chat" $sections)) }}
    {{- $_ := pick $config.chat "people" "email_domain" "teams" "namespaces" "admins" | set $dashboard "chat" }}
  {{- end }}
{{- else }}
  {{- $dashboard = pick $dashboard "enabled" "edit_policies" "url" }}
{{- end }}
{{- $_ := set $config "dashboard" $dashboard }}
{{- if not (has "chat" $sections) }}{{ $_ := unset $config "chat" }}{{ end }}
{{- $_ := hasKey (get $.Values.roles $role) "storage" | ternary "/var/lib/fallow" "/tmp/state" | set $config "state_dir" }}
{{- toYaml $config }}
{{- end }}

{{/* The name of each container's port for metrics and health. Only the dcgm role may have several. */}}
{{- define "fallow.portsOf" -}}
{{- $ := first . }}{{ $ports := list "metrics" }}
{{- range untilStep 1 (get (get $.Values.roles (last .)) "shards" | default 1 | int) 1 }}
  {{- $ports = printf "metrics-%d" . | append $ports }}
{{- end }}
{{- toJson $ports }}
{{- end }}
