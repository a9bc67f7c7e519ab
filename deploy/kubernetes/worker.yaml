apiVersion: apps/v1
kind: Deployment
metadata:
  name: stream-nb-worker
spec:
  replicas: 2 # at most one for each input partition
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: stream-nb
          image: stream-nb
          args: [run, --listen, "0.0.0.0:9464"]
          envFrom:
            - configMapRef: {name: stream-nb}
            - secretRef: {name: stream-nb}
          ports: [{name: metrics, containerPort: 9464}]
          # An outage of Kafka or Redis fails readiness only: a restart would not help.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
---
# A headless Service, so that Prometheus discovers every worker, including unready ones.
apiVersion: v1
kind: Service
metadata:
  name: stream-nb-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: worker}
  ports: [{name: metrics, port: 9464, targetPort: metrics}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stream-nb-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
