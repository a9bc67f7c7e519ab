# The HTTP API. It does not start unless the Secret has STREAM_NB_TOKEN.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stream-nb-api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
    spec:
      containers:
        - name: stream-nb
          image: stream-nb
          args: [serve, --listen, "0.0.0.0:8465"]
          envFrom:
            - configMapRef: {name: stream-nb}
            - secretRef: {name: stream-nb}
          ports: [{name: http, containerPort: 8465}]
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until the Service has stopped routing to the pod
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi} # two replicas of the model during a reload
---
apiVersion: v1
kind: Service
metadata:
  name: stream-nb-api
spec:
  selector: {app.kubernetes.io/component: api}
  ports: [{name: http, port: 8465, targetPort: http}]
