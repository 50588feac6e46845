apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  template:
    metadata: {labels: {app: web}}
    spec:
      containers: [{name: web, ports: [{name: https, containerPort: 8443}]}]
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  selector: {app: web}
  clusterIP: 198.19.0.80
  ports: [{port: 443, targetPort: https}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec:
  replicas: 2
  template:
    metadata: {labels: {app: db}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup, namespace: shop}
spec:
  jobTemplate:
    spec:
      template:
        metadata: {labels: {app: backup}}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-6d4f-x2k
  namespace: shop
  labels: {app: web}
  ownerReferences: [{kind: ReplicaSet, name: web-6d4f, controller: true}]
spec:
  nodeName: n1
  containers: [{name: web, ports: [{name: https, containerPort: 8443}]}]
status: {podIP: 198.18.0.5, hostIP: 192.0.2.4}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: web-6d4f
  namespace: shop
  ownerReferences: [{kind: Deployment, name: web, controller: true}]
spec:
  template:
    metadata: {labels: {app: web}}
