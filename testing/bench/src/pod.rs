//! A Deployment's pod as the API server returns it, of about 5 kB.

use std::net::{IpAddr, Ipv4Addr};

use fairlead_testkit::pods::NODE_V4;

use crate::load::{Kind, NODE, Object, VERSION};

pub struct Pod<'a> {
    /// Makes the UID and the container's ID.
    pub serial: usize,
    pub namespace: &'a str,
    pub name: &'a str,
    pub app: &'a str,
    pub tier: &'a str,
    pub node: &'a str,
    /// With none, it is pending.
    pub address: Option<IpAddr>,
}

const TIME: &str = "2026-01-05T09:30:00Z";

/// What the real server would write by itself.
const MANAGED_FIELDS: &str = concat!(
    r#"[{"manager":"kube-controller-manager","operation":"Update","apiVersion":"v1","fieldsType":"FieldsV1","#,
    r#""fieldsV1":{"f:metadata":{"f:annotations":{".":{},"f:prometheus.io/port":{},"f:prometheus.io/scrape":{}},"#,
    r#""f:generateName":{},"f:labels":{".":{},"f:app":{},"f:pod-template-hash":{},"f:tier":{},"f:version":{}},"#,
    r#""f:ownerReferences":{}},"f:spec":{"f:containers":{"k:{\"name\":\"main\"}":{".":{},"f:env":{".":{},"#,
    r#""k:{\"name\":\"LOG_LEVEL\"}":{".":{},"f:name":{},"f:value":{}}},"f:image":{},"f:imagePullPolicy":{},"#,
    r#""f:name":{},"f:ports":{".":{},"k:{\"containerPort\":8080,\"protocol\":\"TCP\"}":{".":{},"#,
    r#""f:containerPort":{},"f:name":{},"f:protocol":{}}},"f:readinessProbe":{".":{},"f:failureThreshold":{},"#,
    r#""f:httpGet":{".":{},"f:path":{},"f:port":{},"f:scheme":{}},"f:periodSeconds":{},"f:successThreshold":{},"#,
    r#""f:timeoutSeconds":{}},"f:resources":{".":{},"f:limits":{".":{},"f:memory":{}},"f:requests":{".":{},"#,
    r#""f:cpu":{},"f:memory":{}}},"f:terminationMessagePath":{},"f:terminationMessagePolicy":{}}},"#,
    r#""f:dnsPolicy":{},"f:enableServiceLinks":{},"f:restartPolicy":{},"f:schedulerName":{},"#,
    r#""f:securityContext":{},"f:terminationGracePeriodSeconds":{}}}},"#,
    r#"{"manager":"kubelet","operation":"Update","apiVersion":"v1","fieldsType":"FieldsV1","fieldsV1":{"f:status":"#,
    r#"{"f:conditions":{"k:{\"type\":\"ContainersReady\"}":{".":{},"f:lastProbeTime":{},"f:lastTransitionTime":{},"#,
    r#""f:status":{},"f:type":{}},"k:{\"type\":\"Initialized\"}":{".":{},"f:lastProbeTime":{},"#,
    r#""f:lastTransitionTime":{},"f:status":{},"f:type":{}},"k:{\"type\":\"Ready\"}":{".":{},"f:lastProbeTime":{},"#,
    r#""f:lastTransitionTime":{},"f:status":{},"f:type":{}}},"f:containerStatuses":{},"f:hostIP":{},"f:hostIPs":{},"#,
    r#""f:phase":{},"f:podIP":{},"f:podIPs":{},"f:startTime":{}}},"subresource":"status"}]"#,
);

/// All of the spec but `nodeName`.
const SPEC: &str = concat!(
    r#""volumes":[{"name":"kube-api-access","projected":{"sources":[{"serviceAccountToken":"#,
    r#"{"expirationSeconds":3607,"path":"token"}},{"configMap":{"name":"kube-root-ca.crt","items":"#,
    r#"[{"key":"ca.crt","path":"ca.crt"}]}}],"defaultMode":420}}],"#,
    r#""containers":[{"name":"main","image":"registry.example/shop/service:1.42.0","#,
    r#""ports":[{"name":"http","containerPort":8080,"protocol":"TCP"}],"env":[{"name":"LOG_LEVEL","value":"info"}],"#,
    r#""resources":{"limits":{"memory":"256Mi"},"requests":{"cpu":"100m","memory":"128Mi"}},"#,
    r#""volumeMounts":[{"name":"kube-api-access","readOnly":true,"#,
    r#""mountPath":"/var/run/secrets/kubernetes.io/serviceaccount"}],"#,
    r#""readinessProbe":{"httpGet":{"path":"/ready","port":8080,"scheme":"HTTP"},"timeoutSeconds":1,"#,
    r#""periodSeconds":10,"successThreshold":1,"failureThreshold":3},"#,
    r#""terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File","#,
    r#""imagePullPolicy":"IfNotPresent"}],"restartPolicy":"Always","terminationGracePeriodSeconds":30,"#,
    r#""dnsPolicy":"ClusterFirst","serviceAccountName":"default","securityContext":{},"#,
    r#""schedulerName":"default-scheduler","tolerations":[{"key":"node.kubernetes.io/not-ready","#,
    r#""operator":"Exists","effect":"NoExecute","tolerationSeconds":300},{"key":"node.kubernetes.io/unreachable","#,
    r#""operator":"Exists","effect":"NoExecute","tolerationSeconds":300}],"enableServiceLinks":true"#,
);

impl Pod<'_> {
    pub fn uid(serial: usize) -> String {
        format!("00000000-0000-4000-8000-{serial:012x}")
    }

    /// Written as text, since building 150,000 JSON trees would take longer than the benchmark.
    pub fn object(&self) -> Object {
        let Self {
            serial,
            namespace,
            name,
            app,
            tier,
            node,
            ..
        } = *self;
        let status = self
            .address
            .map_or_else(|| r#""phase":"Pending""#.into(), |ip| running(serial, node, ip));
        let json = [
            &format!(
                r#"{{"kind":"Pod","apiVersion":"v1","metadata":{{"name":"{name}","generateName":"{app}-","#
            ),
            &format!(r#""namespace":"{namespace}","uid":"{}","#, Self::uid(serial)),
            &format!(
                r#""resourceVersion":"{VERSION}","creationTimestamp":"{TIME}","labels":{{"app":"{app}","#
            ),
            &format!(r#""pod-template-hash":"7c9d8b6f54","tier":"{tier}","version":"1.42.0"}},"#),
            r#""annotations":{"prometheus.io/port":"8080","prometheus.io/scrape":"true"},"#,
            &format!(
                r#""ownerReferences":[{{"apiVersion":"apps/v1","kind":"ReplicaSet","name":"{app}-7c9d8b6f54","#
            ),
            r#""uid":"11111111-0000-4000-8000-000000000000","controller":true,"blockOwnerDeletion":true}],"#,
            r#""managedFields":"#,
            MANAGED_FIELDS,
            &format!(r#"}},"spec":{{{SPEC},"nodeName":"{node}"}},"status":{{{status}}}}}"#),
        ];
        Object {
            kind: Kind::Pod,
            namespace: namespace.into(),
            name: name.into(),
            node: node.into(),
            json: json.concat(),
        }
    }
}

fn running(serial: usize, node: &str, address: IpAddr) -> String {
    // kube-router knows its node's pods by this.
    let host = if node == NODE {
        NODE_V4
    } else {
        Ipv4Addr::new(198, 51, 100, 9)
    };
    let conditions = ["Initialized", "Ready", "ContainersReady", "PodScheduled"].map(|kind| {
        format!(r#"{{"type":"{kind}","status":"True","lastProbeTime":null,"lastTransitionTime":"{TIME}"}}"#)
    });
    [
        format!(
            r#""phase":"Running","conditions":[{}],"hostIP":"{host}","#,
            conditions.join(",")
        ),
        format!(r#""podIP":"{address}","podIPs":[{{"ip":"{address}"}}],"startTime":"{TIME}","#),
        format!(r#""containerStatuses":[{{"name":"main","state":{{"running":{{"startedAt":"{TIME}"}}}},"#),
        r#""lastState":{},"ready":true,"restartCount":0,"image":"registry.example/shop/service:1.42.0","#
            .into(),
        format!(
            r#""imageID":"registry.example/shop/service@sha256:{}","#,
            "5e".repeat(32)
        ),
        format!(
            r#""containerID":"containerd://{}{serial:08x}","started":true}}],"#,
            "c0".repeat(28)
        ),
        r#""qosClass":"Burstable""#.into(),
    ]
    .concat()
}
