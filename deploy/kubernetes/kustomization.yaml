# Needs the Secrets rabbitgate-tls and rabbitgate-broker. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - disruption-budget.yaml
  - service.yaml
  - statefulset.yaml
labels:
  - pairs:
      app.kubernetes.io/name: rabbitgate
    includeSelectors: true
images:
  - name: rabbitgate
    newTag: 0.1.0
configMapGenerator:
  - name: rabbitgate
    files: [rabbitgate.toml]
    # The gateway reloads the file, so a changed rule should not restart the pods.
    options:
      disableNameSuffixHash: true
