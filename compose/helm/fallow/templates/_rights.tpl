{{/*
The rules of each role. A test holds them equal to what `fallow doctor` asks for.
*/}}

{{/* The kinds of owner that Fallow knows, by name, with those of config.owner_kinds on top. */}}
{{- define "fallow.ownerKinds" -}}
{{- $kinds := dict }}
{{- range $kind, $group := dict
  "Deployment" "apps" "ReplicaSet" "apps" "StatefulSet" "apps" "Job" "batch"
  "LeaderWorkerSet" "leaderworkerset.x-k8s.io" "JobSet" "jobset.x-k8s.io"
  "PyTorchJob" "kubeflow.org" "MPIJob" "kubeflow.org" "Notebook" "kubeflow.org" "TrainJob" "trainer.kubeflow.org"
  "RayCluster" "ray.io" "RayJob" "ray.io" "RayService" "ray.io" "InferenceService" "serving.kserve.io" }}
  {{- $_ := dict "group" $group "plural" (printf "%ss" (lower $kind)) "patched" true | set $kinds $kind }}
{{- end }}
{{- range .Values.config.owner_kinds }}
  {{- $group := splitList "/" .api_version | initial | join "" }}
  {{- $patched := or .replicas_field .suspend_field .stop_annotation .pod_specs }}
  {{- $_ := dict "group" $group "plural" .plural "patched" $patched | set $kinds .kind }}
{{- end }}
{{- toJson $kinds }}
{{- end }}

{{- define "fallow.rules.kubernetes" }}
- {apiGroups: [""], resources: [nodes, pods, namespaces, events], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, watch]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [list, watch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, watch]}
- {apiGroups: [serving.knative.dev], resources: [revisions], verbs: [list, watch]}
- {apiGroups: [karpenter.sh], resources: [nodepools, nodeclaims], verbs: [list, watch]}
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaims, resourceclaimtemplates]
  verbs: [list, watch]
- apiGroups: [kueue.x-k8s.io]
  resources: [topologies, resourceflavors, cohorts, clusterqueues, localqueues, workloads]
  verbs: [list, watch]
- {apiGroups: [scheduling.volcano.sh, scheduling.run.ai], resources: [podgroups, queues], verbs: [list, watch]}
- {apiGroups: [topology.volcano.sh], resources: [hypernodes], verbs: [list, watch]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [kai.scheduler], resources: [topologies], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
{{- if include "fallow.roles" . | fromJsonArray | has "dashboard" }}
- {apiGroups: [metrics.k8s.io], resources: [nodes, pods], verbs: [list]}
{{- end }}
{{- if .Values.config.policies }}
- {apiGroups: [helm.toolkit.fluxcd.io], resources: [helmreleases], verbs: [list, watch]}
{{- $kinds := include "fallow.ownerKinds" . | fromJson }}
{{- range omit $kinds "Deployment" "ReplicaSet" "StatefulSet" "Job" "JobSet" "RayCluster" }}
- {apiGroups: [{{ quote .group }}], resources: [{{ quote .plural }}], verbs: [list, watch]}
{{- end }}
{{- end }}
{{- end }}

{{- define "fallow.rules.dcgm" }}
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
{{- end }}

{{- define "fallow.rules.karpenter" }}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{- end }}

{{- define "fallow.rules.reaper" }}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
- {apiGroups: [batch], resources: [cronjobs], verbs: [list]}
- {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [list]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
- {apiGroups: [scheduling.volcano.sh, scheduling.run.ai], resources: [podgroups], verbs: [list]}
- {apiGroups: [serving.knative.dev], resources: [revisions], verbs: [list]}
- {apiGroups: [helm.toolkit.fluxcd.io], resources: [helmreleases], verbs: [list]}
{{- range include "fallow.ownerKinds" . | fromJson }}
- {apiGroups: [{{ quote .group }}], resources: [{{ quote .plural }}], verbs: [list]}
{{- end }}
{{- range .Values.config.policies }}
{{- if and (or .reclaim_after .share_after .on_demand (kindIs "map" .on_demand)) (not .skip_cpu_check) }}
- {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
{{- break }}
{{- end }}
{{- end }}
{{- end }}

{{- define "fallow.rules.reaper-actions" }}
- {apiGroups: [""], resources: [events], verbs: [create, get]}
- {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [patch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [patch]}
{{- range include "fallow.ownerKinds" . | fromJson }}
{{- if .patched }}
- {apiGroups: [{{ quote .group }}], resources: [{{ quote .plural }}], verbs: [patch]}
{{- end }}
{{- end }}
{{- range .Values.config.policies }}
{{- if .evict_bare_pods }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- break }}
{{- end }}
{{- end }}
{{- end }}
