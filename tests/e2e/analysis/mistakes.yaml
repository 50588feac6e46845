apiVersion: apps/v1
kind: Deployment
metadata: {name: hook, namespace: tools}
spec:
  template:
    metadata: {labels: {app: hook}}
    spec:
      nodeSelector: {kubernetes.io/os: windows}
---
apiVersion: v1
kind: Service
metadata: {name: hook, namespace: tools}
spec:
  selector: {app: hook}
  ports: [{port: 443, targetPort: 9443}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hook}
webhooks:
  - name: validate.example.com
    clientConfig: {service: {namespace: tools, name: hook}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hook, namespace: tools}
spec:
  podSelector: {matchLabels: {app: hook}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: monitor}}
        - ipBlock: {cidr: 192.0.2.9/24, except: [192.0.2.128/25]}
      ports: [{port: 9090}]
    - form: [{podSelector: {}}]
      ports: [{port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: Old_Name, namespace: tools}
spec:
  podSelector: {matchLabels: {app: hok}}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 80
        - port: 90
          endPort: 85
  egress: [{}]
