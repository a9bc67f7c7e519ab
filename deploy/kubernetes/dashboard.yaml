# The dashboard shows events without authentication, so it binds to loopback and has no Service:
#   kubectl port-forward deployment/stream-nb-dashboard 8464
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stream-nb-dashboard
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/component: dashboard}
    spec:
      containers:
        - name: stream-nb
          image: stream-nb
          args: [dashboard, --listen, "127.0.0.1:8464"]
          envFrom:
            - configMapRef: {name: stream-nb}
          env:
            - name: STREAM_NB_REDIS
              valueFrom:
                secretKeyRef: {name: stream-nb, key: STREAM_NB_REDIS}
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - import urllib.request as r; r.urlopen('http://127.0.0.1:8464/livez')
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
