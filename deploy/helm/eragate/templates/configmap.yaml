apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "eragate.metadata" . | nindent 2 }}
data:
  gateway.yaml: |
    {{- include "eragate.config" . | nindent 4 }}
