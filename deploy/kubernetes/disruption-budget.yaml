apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rabbitgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: rabbitgate
