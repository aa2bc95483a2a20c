# A StatefulSet, because each replica must find its own outbox again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rabbitgate
spec:
  serviceName: rabbitgate-pods
  replicas: 2
  podManagementPolicy: Parallel
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # The preStop pause, server.drain_time, and ten seconds to flush.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # The Service would otherwise add RABBITGATE_PORT and the like, beside the settings' variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: rabbitgate
      containers:
        - name: rabbitgate
          image: rabbitgate
          ports:
            - name: grpc
              containerPort: 50051
            - name: admin
              containerPort: 9090
          # The kubelet has no client certificate, so it probes the admin port.
          startupProbe:
            grpc:
              port: 9090
              service: liveness
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            grpc:
              port: 9090
              service: liveness
            timeoutSeconds: 5
          readinessProbe:
            grpc:
              port: 9090
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # An idle gateway exits at once, before the nodes have stopped sending it connections.
            preStop:
              sleep:
                seconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 128Mi
            limits:
              # The gateway's limits.memory defaults to 90% of this.
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: settings
              mountPath: /etc/rabbitgate
              readOnly: true
            - name: data
              mountPath: /var/lib/rabbitgate
      volumes:
        # Mounted whole: a subPath mount would never see a renewed certificate.
        - name: settings
          projected:
            defaultMode: 0440
            sources:
              - configMap:
                  name: rabbitgate
              - secret:
                  name: rabbitgate-tls
              - secret:
                  name: rabbitgate-broker
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # limits.outbox_bytes and limits.spill_bytes, with room for the store's overhead.
            storage: 20Gi
