{{- $roles := .Files.Get "files/roles.yaml" | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: earmark-controller
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- range $kind, $scope := dict "ClusterRole" "" "Role" "InSystem" }}
{{- $rules := get $roles (print "controllerReads" $scope) }}
{{- if not $.Values.observeOnly }}
{{- $rules = concat $rules (get $roles (print "controllerWrites" $scope)) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: earmark-controller
  {{- if $scope }}
  namespace: modelplane-system
  {{- end }}
rules:
{{ toYaml $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: earmark-controller
  {{- if $scope }}
  namespace: modelplane-system
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: earmark-controller}
subjects:
- {kind: ServiceAccount, name: earmark-controller, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- range $name, $rules := dict "viewer" $roles.viewer "platform" (concat $roles.viewer $roles.platform) "ml" $roles.ml }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: earmark-{{ $name }}
rules:
{{ toYaml $rules }}
{{- end }}
