apiVersion: v1
kind: Service
metadata:
  name: rabbitgate
spec:
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      # Proxies must pass the TLS through: the client's certificate is its identity.
      appProtocol: tls
---
# Gives each pod a name, for reaching one replica's outbox or balancing in the client.
apiVersion: v1
kind: Service
metadata:
  name: rabbitgate-pods
spec:
  clusterIP: None
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: tls
