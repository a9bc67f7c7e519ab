# A patch for every Deployment: no privileges, a read-only root, and a precompiled kernel cache.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # numba only reads a cache that it could also write.
        - name: copy-kernels
          image: stream-nb
          command: [cp, -R, /var/cache/stream-nb/., /kernels]
          volumeMounts: [{name: kernels, mountPath: /kernels}]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: stream-nb
          volumeMounts: [{name: kernels, mountPath: /var/cache/stream-nb}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: kernels
          emptyDir: {sizeLimit: 256Mi}
