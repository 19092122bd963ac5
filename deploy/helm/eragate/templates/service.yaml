apiVersion: v1
kind: Service
metadata:
  {{- include "eragate.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "eragate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Apart from the first, so that a load balancer never exposes the admin port.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "eragate.name" . }}-admin
  labels:
    {{- include "eragate.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a draining pod is still scraped
  selector:
    {{- include "eragate.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464, targetPort: admin}
