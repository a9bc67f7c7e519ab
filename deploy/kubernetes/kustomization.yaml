# Kafka and Redis are not included. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - worker.yaml
  - api.yaml
  - dashboard.yaml

labels:
  - pairs: {app.kubernetes.io/name: stream-nb}
    includeSelectors: true

images:
  - name: stream-nb
    newName: stream-nb # your registry's name for the image
    newTag: 0.1.0

# Any option, as STREAM_NB_<OPTION>. Passwords go in the Secret named stream-nb.
configMapGenerator:
  - name: stream-nb
    literals:
      - STREAM_NB_KAFKA=kafka:9092
      - STREAM_NB_MODEL=default
      - STREAM_NB_INPUT=events

patches:
  - path: pod.yaml
    target: {kind: Deployment}
