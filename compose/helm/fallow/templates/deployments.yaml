{{- range $role := include "fallow.deployed" . | fromJsonArray }}
{{- $it := list $ $role }}
{{- $name := include "fallow.nameOf" $it }}
{{- $values := include "fallow.valuesOf" $it | fromJson }}
{{- $ports := include "fallow.portsOf" $it | fromJsonArray }}
{{- $image := $.Values.image }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "fallow.labelsOf" $it | nindent 4 }}
spec:
  {{- if eq $role "worker" }}
  replicas: {{ $values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a worker too many may get no partition
  {{- else }}
  replicas: 1
  strategy:
    type: Recreate  # two copies must not run at once
  {{- end }}
  selector:
    matchLabels: {{- include "fallow.selectorOf" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "fallow.selectorOf" $it | fromYaml) ($values.labels | default dict) | toYaml | nindent 8 }}
      {{- $checksum := dict "checksum/config" (include "fallow.configOf" $it | sha256sum) }}
      annotations: {{- merge $checksum ($values.annotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "fallow.accountOf" $it }}
      automountServiceAccountToken: {{ has $role (list "single" "kubernetes" "dcgm" "karpenter" "reaper") }}
      enableServiceLinks: false  # their variables would start with FALLOW_, as settings do
      terminationGracePeriodSeconds: 60  # for a worker's last checkpoint
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with $image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick $values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with $value }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- /*
      The DCGM shards share a pod. A change of their number deals the partitions anew, so every old shard
      must have stopped before any new one starts, and Kubernetes sees to that only within one Deployment.
      */}}
      containers:
        {{- range $index, $port := $ports }}
        - name: {{ if gt (len $ports) 1 }}shard-{{ $index }}{{ else }}fallow{{ end }}
          {{- if $image.digest }}
          image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
          {{- else }}
          image: {{ printf "%s:%s" $image.repository ($image.tag | default $.Chart.AppVersion) | quote }}
          {{- end }}
          imagePullPolicy: {{ $image.pullPolicy }}
          args:
            - --log-format={{ $.Values.logFormat }}
            - run
            - --monitoring={{ $.Values.listenAddress }}:{{ add 8471 $index }}
            {{- if ne $role "single" }}
            - --role={{ $role }}
            {{- end }}
            {{- if gt (len $ports) 1 }}
            - --shard={{ $index }}/{{ len $ports }}
            {{- end }}
          env:
            - name: FALLOW_CONFIG  # not an argument, so that commands under `kubectl exec` find it too
              value: /etc/fallow/fallow.yaml
            {{- $sections := include "fallow.secretSectionsOf" $it | fromJsonArray }}
            {{- range $key, $reference := $.Values.secrets }}
            {{- if has (splitList "." $key | first) $sections }}
            - name: FALLOW_{{ $key | replace "." "__" | upper }}
              valueFrom:
                secretKeyRef: {{- toYaml $reference | nindent 18 }}
            {{- end }}
            {{- end }}
            {{- with $values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: {{ $port }}
              containerPort: {{ add 8471 $index }}
            {{- if and $.Values.dashboardService.enabled (has $role (list "single" "dashboard")) }}
            - name: dashboard
              containerPort: 8470
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: {{ $port }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $port }}}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $port }}}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{- toYaml ($values.resources | default dict) | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError  # the last line of the log names the cause
          volumeMounts:
            - {name: config, mountPath: /etc/fallow, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $values.storage }}
            - {name: state, mountPath: /var/lib/fallow}
            {{- end }}
            {{- with $values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tmp
          emptyDir: {}
        {{- with $values.storage }}
        - name: state
          persistentVolumeClaim: {claimName: {{ .existingClaim | default $name | quote }}}
        {{- end }}
        {{- with $values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
