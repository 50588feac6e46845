# A shop of three pods on node n1: visitors call the frontend, which calls the API, which calls the database.
apiVersion: v1
kind: Namespace
metadata:
  name: shop
---
apiVersion: v1
kind: Pod
metadata:
  name: frontend
  namespace: shop
  labels:
    app: frontend
spec:
  nodeName: n1
  containers:
    - name: frontend
      image: shop/frontend
      ports:
        - name: http
          containerPort: 80
status:
  phase: Running
  podIPs:
    - ip: 198.18.0.11
    - ip: 2001:db8::11
---
apiVersion: v1
kind: Pod
metadata:
  name: api
  namespace: shop
  labels:
    app: api
spec:
  nodeName: n1
  containers:
    - name: api
      image: shop/api
      ports:
        - name: http
          containerPort: 8080
status:
  phase: Running
  podIPs:
    - ip: 198.18.0.12
    - ip: 2001:db8::12
---
apiVersion: v1
kind: Pod
metadata:
  name: db
  namespace: shop
  labels:
    app: db
spec:
  nodeName: n1
  containers:
    - name: db
      image: shop/db
      ports:
        - name: postgres
          containerPort: 5432
status:
  phase: Running
  podIPs:
    - ip: 198.18.0.13
    - ip: 2001:db8::13
