//! Writes drafts as Kubernetes objects in YAML, with comments for the reviewer.

use std::collections::BTreeMap;

use fairlead_model::cluster_policy::{GROUP, KIND, VERSIONS};
use fairlead_model::labels::NAMESPACE_NAME_LABEL;
use fairlead_policy_analysis::text::some_of;
use fairlead_policy_analysis::traffic::suggest::{Draft, Peer, PodSelector, PortRange, Rule};
use serde::Serialize;
use serde_json::{Value, json};
use serde_saphyr_writer::{Commented, ser_options, to_string_with_options};

/// The most rules, peers, names or protocols that one list of a ClusterNetworkPolicy may have.
const MAX_ITEMS: usize = 25;
/// The last place in a tier, so that every guardrail of the administrators comes first.
const LAST_PRIORITY: u16 = 1000;
const COMMENT_WIDTH: usize = 110;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Object<'a, Spec> {
    api_version: String,
    kind: &'static str,
    metadata: Metadata<'a>,
    spec: Spec,
}

#[derive(Serialize)]
struct Metadata<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct PolicySpec<'a> {
    pod_selector: Selector<'a>,
    policy_types: [&'static str; 2],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ingress: Vec<RuleYaml<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    egress: Vec<RuleYaml<'a>>,
}

#[derive(Serialize)]
struct RuleYaml<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<Vec<PeerYaml<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<Vec<PeerYaml<'a>>>,
    ports: Vec<PortYaml>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PortYaml {
    port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    end_port: Option<u16>,
    protocol: &'static str,
}

impl From<&PortRange> for PortYaml {
    fn from(range: &PortRange) -> Self {
        Self {
            port: range.first,
            end_port: (range.last != range.first).then_some(range.last),
            protocol: range.protocol.name(),
        }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct PeerYaml<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace_selector: Option<Selector<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_selector: Option<Selector<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ip_block: Option<Block>,
}

#[derive(Serialize)]
struct Block {
    cidr: Commented<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    except: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Selector<'a> {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    match_labels: BTreeMap<&'a str, Commented<&'a str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Value>,
}

#[derive(Serialize)]
struct ClusterSpec<'a> {
    tier: &'static str,
    priority: u16,
    subject: Subject<'a>,
    egress: &'a [Value],
}

#[derive(Serialize)]
struct Subject<'a> {
    pods: PeerYaml<'a>,
}

/// Returns one YAML document for each object. The default deny is last, so that `kubectl apply` allows first.
pub fn documents(namespace: &str, drafts: &[Draft]) -> anyhow::Result<Vec<String>> {
    let mut documents = Vec::new();
    for draft in drafts {
        documents.extend(cluster_policies(namespace, draft)?);
    }
    for draft in drafts {
        let peers = |rule| Some(peers(namespace, rule));
        let rule = |rule: &Rule, from, to| RuleYaml {
            from,
            to,
            ports: rule.ports.iter().map(PortYaml::from).collect(),
        };
        let spec = PolicySpec {
            pod_selector: selector(&draft.selector, ""),
            ingress: draft
                .rules
                .ingress
                .iter()
                .map(|listed| rule(listed, peers(listed), None))
                .collect(),
            egress: draft
                .rules
                .egress
                .iter()
                .map(|listed| rule(listed, None, peers(listed)))
                .collect(),
            ..PolicySpec::default()
        };
        documents.push(policy(namespace, &draft.name, &workloads(draft), spec)?);
    }
    let about = "Denies whatever no other policy allows, to future pods too.";
    documents.push(policy(namespace, "default-deny", about, PolicySpec::default())?);
    Ok(documents)
}

/// Returns the text as wrapped comment lines.
pub fn comment(text: &str) -> String {
    let mut lines = String::from("#");
    let mut width = 0;
    for word in printable(text).split(' ') {
        if width > 0 && width + word.len() > COMMENT_WIDTH {
            lines += "\n#  ";
            width = 0;
        }
        width += word.len() + 1;
        lines.extend([" ", word]);
    }
    lines + "\n"
}

/// A comment has no escapes, and YAML parsers differ on which characters end one.
fn printable(text: &str) -> String {
    let escape = |c: char| match c {
        ' '..='~' => c.to_string(),
        _ => c.escape_default().to_string(),
    };
    text.chars().map(escape).collect()
}

fn document(about: &str, object: &impl Serialize) -> anyhow::Result<String> {
    let options = ser_options! { prefer_block_scalars: false };
    Ok(comment(about) + &to_string_with_options(object, options)?)
}

fn workloads(draft: &Draft) -> String {
    some_of(
        draft
            .workloads
            .iter()
            .map(|workload| format!("{} {}", workload.kind, workload.name.name)),
    )
}

fn policy(namespace: &str, name: &str, about: &str, spec: PolicySpec<'_>) -> anyhow::Result<String> {
    let object = Object {
        api_version: "networking.k8s.io/v1".into(),
        kind: "NetworkPolicy",
        metadata: Metadata {
            name,
            namespace: Some(namespace),
        },
        spec: PolicySpec {
            policy_types: ["Ingress", "Egress"],
            ..spec
        },
    };
    document(about, &object)
}

/// They are in the Admin tier, because the Baseline tier never applies to a pod that the default deny isolates.
fn cluster_policies(namespace: &str, draft: &Draft) -> anyhow::Result<Vec<String>> {
    let mut rules = Vec::new();
    for (ports, names) in &draft.domains {
        let protocols = ports.iter().map(
            |PortRange {
                 protocol,
                 first,
                 last,
             }| {
                let port = if first == last {
                    json!({"number": first})
                } else {
                    json!({"range": {"start": first, "end": last}})
                };
                json!({protocol.name().to_lowercase(): {"destinationPort": port}})
            },
        );
        for protocols in Vec::from_iter(protocols).chunks(MAX_ITEMS) {
            let rule =
                |names| json!({"action": "Accept", "to": [{"domainNames": names}], "protocols": protocols});
            rules.extend(names.chunks(MAX_ITEMS).map(rule));
        }
    }
    let about = format!(
        "{}, by domain name. It takes a cluster administrator, and the experimental CRD.",
        workloads(draft)
    );
    let write = |(position, egress): (usize, &[Value])| {
        let suffix = if position == 0 {
            String::new()
        } else {
            format!(".{}", position + 1)
        };
        let pods = PeerYaml {
            namespace_selector: Some(namespace_selector(namespace, "")),
            pod_selector: Some(selector(&draft.selector, "")),
            ip_block: None,
        };
        let object = Object {
            api_version: format!("{GROUP}/{}", VERSIONS[0]),
            kind: KIND,
            metadata: Metadata {
                name: &format!("{namespace}.{}{suffix}", draft.name),
                namespace: None,
            },
            spec: ClusterSpec {
                tier: "Admin",
                priority: LAST_PRIORITY,
                subject: Subject { pods },
                egress,
            },
        };
        document(&about, &object)
    };
    rules.chunks(MAX_ITEMS).enumerate().map(write).collect()
}

fn peers<'a>(own_namespace: &str, rule: &'a Rule) -> Vec<PeerYaml<'a>> {
    let peer = |(peer, about): &'a (Peer, String)| match peer {
        Peer::Pods { namespace, selector }
            if namespace != own_namespace && *selector == PodSelector::default() =>
        {
            PeerYaml {
                namespace_selector: Some(namespace_selector(namespace, &format!("every pod, for {about}"))),
                ..PeerYaml::default()
            }
        }
        Peer::Pods {
            namespace,
            selector: pods,
        } => PeerYaml {
            namespace_selector: (namespace != own_namespace).then(|| namespace_selector(namespace, "")),
            pod_selector: Some(selector(pods, about)),
            ip_block: None,
        },
        Peer::Block { cidr, except } => PeerYaml {
            ip_block: Some(Block {
                cidr: Commented(cidr.to_string(), printable(about)),
                except: except.iter().map(ToString::to_string).collect(),
            }),
            ..PeerYaml::default()
        },
    };
    rule.peers.iter().map(peer).collect()
}

/// The comment goes beside the first label.
fn selector<'a>(selector: &'a PodSelector, about: &str) -> Selector<'a> {
    let mut about = printable(about);
    let labels = selector.labels.iter();
    Selector {
        match_labels: labels
            .map(|(key, value)| (&**key, Commented(&**value, std::mem::take(&mut about))))
            .collect(),
        match_expressions: (selector.absent.iter())
            .map(|key| json!({"key": key, "operator": "DoesNotExist"}))
            .collect(),
    }
}

fn namespace_selector<'a>(name: &'a str, about: &str) -> Selector<'a> {
    Selector {
        match_labels: BTreeMap::from([(NAMESPACE_NAME_LABEL, Commented(name, printable(about)))]),
        match_expressions: Vec::new(),
    }
}
