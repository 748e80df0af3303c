{{- /* As templates, so that an upgrade updates them. They are kept, since deleting a CRD deletes its objects. */}}
{{- range .Files.Lines "files/api.jsonl" }}
{{- if . }}
---
{{ . }}
{{- end }}
{{- end }}
{{- /* It holds credentials and the certificate authority, so it is kept too. */}}
{{- if and (ne .Release.Namespace "modelplane-system") (not (lookup "v1" "Namespace" "" "modelplane-system")) }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: modelplane-system
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
