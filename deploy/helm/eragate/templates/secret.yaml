{{- if not .Values.secret.existing }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "eragate.name" .) | dig "data" "ERAGATE_SECRET" "" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "eragate.metadata" . | nindent 2 }}
data:
  ERAGATE_SECRET: {{ .Values.secret.value | b64enc | default $kept | default (randAlphaNum 48 | b64enc) | quote }}
  {{- if .Values.store.enabled }}
  ERAGATE_STORE: {{ required "store.url or secret.existing is required" .Values.store.url | b64enc | quote }}
  {{- end }}
{{- end }}
