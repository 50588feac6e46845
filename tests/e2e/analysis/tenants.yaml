# Two tenants and the system's pods, for the guardrails in examples/.
{apiVersion: v1, kind: Namespace, metadata: {name: kube-system}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {tenant: blue, egress: restricted}}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: bank, labels: {tenant: green}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: coredns, namespace: kube-system, labels: {k8s-app: kube-dns}}, status: {podIP: 198.18.0.53}}
---
{apiVersion: v1, kind: Pod, metadata: {name: konnectivity, namespace: kube-system, labels: {app: konnectivity-agent}}, status: {podIP: 198.18.0.54}}
---
{apiVersion: v1, kind: Pod, metadata: {name: web, namespace: shop, labels: {app: web}}, spec: {nodeName: n1}, status: {podIP: 198.18.0.11}}
---
{apiVersion: v1, kind: Pod, metadata: {name: db, namespace: shop, labels: {app: db}}, status: {podIP: 198.18.0.12}}
---
{apiVersion: v1, kind: Pod, metadata: {name: ledger, namespace: bank, labels: {app: ledger}}, status: {podIP: 198.18.0.21}}
