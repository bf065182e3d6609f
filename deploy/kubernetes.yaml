# Two vLLM servers that share an encrypted Valkey, each with a tier in its own memory.
# IMAGE is vLLM's, with `pip install '.[encryption]'` from a clone. docs/guides/deployment.md makes the Secret.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  selector: {matchLabels: {app: vllm}}
  template:
    metadata:
      labels: {app: vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false  # Kubernetes would set VLLM_PORT, which vLLM reads
      terminationGracePeriodSeconds: 90  # queued saves get 30 of them
      containers:
        - name: vllm
          image: IMAGE
          command: [vllm, serve, MODEL, --kv-transfer-config]
          args:
            - >-
              {"kv_connector": "KVCompressConnector", "kv_connector_module_path": "kvcompress.connectors.vllm",
              "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"require_salt": true, "stores": [
              "memory://?size=16GB&name=vllm",
              "valkey://kv-store:6379/0?size=56GB&tenant_size=8GB&ttl=7d&password_file=/secrets/password&key_file=/secrets/kv.key"]}}
          ports: [{containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 120}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 48Gi}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secrets, secret: {secretName: kvcompress}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 20Gi}}  # the named memory tier, and vLLM's own use
---
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  selector: {app: vllm}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kv-store}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: kv-store}}
  template:
    metadata: {labels: {app: kv-store}}
    spec:
      containers:
        - name: valkey
          image: valkey/valkey:9
          args: [--maxmemory, 60gb, --save, "", --requirepass, $(PASSWORD)]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: kvcompress, key: password}}}
          ports: [{containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: 6379}}
          resources:
            limits: {memory: 72Gi}
---
apiVersion: v1
kind: Service
metadata: {name: kv-store}
spec:
  selector: {app: kv-store}
  ports: [{port: 6379}]
