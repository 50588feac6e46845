# One node with one pod, on addresses reserved for documentation and tests.
apiVersion: v1
kind: Node
metadata:
  name: n1
status:
  addresses:
    - type: InternalIP
      address: 198.51.100.4
---
apiVersion: v1
kind: Namespace
metadata:
  name: production
---
apiVersion: v1
kind: Pod
metadata:
  name: web-0
  namespace: production
  labels:
    app: web
spec:
  nodeName: n1
  containers:
    - name: web
      image: nginx
      ports:
        - name: http
          containerPort: 80
status:
  phase: Running
  podIP: 198.18.0.5
  podIPs:
    - ip: 198.18.0.5
