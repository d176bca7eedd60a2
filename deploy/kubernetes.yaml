# For Kubernetes 1.30 or later, with NVIDIA's device plugin. Push the image, name it below, and then:
#   kubectl create secret generic jaxserve --from-literal=api-key=KEY [--from-literal=hf-token=TOKEN]
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet  # So that each replica has a cache volume of its own, which outlives its pod.
metadata:
  name: jaxserve
spec:
  replicas: 2
  podManagementPolicy: Parallel
  serviceName: jaxserve-pods
  selector:
    matchLabels:
      app.kubernetes.io/name: jaxserve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jaxserve
    spec:
      # The preStop sleep, then --shutdown-timeout, then time to close connections and free the GPU.
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: jaxserve
          image: registry.example.com/jaxserve:0.1.0
          args:
            - Qwen/Qwen3-4B
            - --tensor-parallel-size=1  # As many as nvidia.com/gpu.
            - --max-model-len=auto
            - --shutdown-timeout=120
          env:
            - name: JAXSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxserve, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # The port opens only once the model is downloaded and compiled. This allows 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /health stays 200 while a core is replaced in good time, so only an overdue recovery diverts new requests.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # A restart ends streams that a late recovery would have saved, so it waits 5 minutes more.
          # A server in which no core can start exits by itself.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # After SIGTERM new requests get a 503, so the Service must drop the pod first.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi  # The weights, and the caches of compiled programs and tokenizers.
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector:
    app.kubernetes.io/name: jaxserve
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Gives each pod a name, such as jaxserve-0.jaxserve-pods, for a router or for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-pods
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: jaxserve
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: jaxserve
