//! Reads a file of assertions, and resolves the names in it.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, bail, ensure};
use fairlead_model::address::{AddressSet, parse_address, parse_cidr};
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Requirement};
use fairlead_model::policy::PodQuery;
use fairlead_model::ports::Ports;
use fairlead_policy_analysis::PortTable;
use fairlead_policy_analysis::assertions::{Assertion, Selection, Selections};
use fairlead_policy_analysis::explain::{Resolver, Target};
use fairlead_policy_analysis::text::pods;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{Options, Spanned};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    /// With a kind, the file can lie among manifests, whose reader skips it.
    #[serde(rename = "kind")]
    _kind: Option<Kind>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
    pub assertions: Vec<Spanned<Statement>>,
}

#[derive(Deserialize)]
enum Kind {
    Assertions,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Statement {
    name: Option<String>,
    from: Ends,
    #[serde(default)]
    except_from: Ends,
    reaches: Option<Ends>,
    never_reaches: Option<Ends>,
    #[serde(default)]
    except_to: Ends,
    ports: Option<Value>,
}

/// One end, or a list of them.
#[derive(Default)]
struct Ends(Vec<End>);

enum End {
    Text(String),
    Pods(PodQuery),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ByLabels {
    namespace: Option<String>,
    #[serde(default)]
    namespace_labels: BTreeMap<String, String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

impl File {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut options = Options::default();
        options.with_snippet = false;
        let file: Self = serde_saphyr::from_str_with_options(text, options)?;
        ensure!(!file.assertions.is_empty(), "there are no assertions");
        Ok(file)
    }

    pub fn pod_cidrs(&self) -> anyhow::Result<Option<AddressSet>> {
        let Some(cidrs) = &self.pod_cidrs else {
            return Ok(None);
        };
        ensure!(!cidrs.is_empty(), "podCIDRs is empty");
        let cidrs: Result<_, _> = cidrs.iter().map(|cidr| parse_cidr(cidr)).collect();
        Ok(Some(cidrs.context("podCIDRs")?))
    }
}

impl Statement {
    pub fn resolve(&self, resolver: &Resolver<'_>) -> anyhow::Result<Assertion> {
        let (must_reach, to) = match (&self.reaches, &self.never_reaches) {
            (Some(to), None) => (true, to),
            (None, Some(to)) => (false, to),
            _ => bail!("it needs either `reaches` or `neverReaches`"),
        };
        let ports = match self.ports_text() {
            Some(text) => text.parse().context("ports")?,
            None if must_reach => bail!("`reaches` needs `ports`, such as 8080, 53/udp or all"),
            None => Ports::Any,
        };
        let selections = |included: &Ends, excluded: &Ends| {
            let resolve = |ends: &Ends| {
                ends.0
                    .iter()
                    .map(|end| end.resolve(resolver))
                    .collect::<anyhow::Result<Vec<_>>>()
            };
            let selections = Selections {
                included: resolve(included)?,
                excluded: resolve(excluded)?,
            };
            ensure!(
                must_reach
                    || !selections
                        .excluded
                        .iter()
                        .any(|end| matches!(end, Selection::Named(_))),
                "any pod can carry a workload's labels, so write the exception as {{namespace: NAME, labels: {{KEY: VALUE}}}}"
            );
            Ok(selections)
        };
        Ok(Assertion {
            must_reach,
            from: selections(&self.from, &self.except_from)?,
            to: selections(to, &self.except_to)?,
            ports: PortTable::from(&ports),
        })
    }

    fn ports_text(&self) -> Option<String> {
        let word = |port: &Value| port.as_str().map_or_else(|| port.to_string(), String::from);
        Some(match self.ports.as_ref()? {
            Value::Array(ports) => Vec::from_iter(ports.iter().map(word)).join(","),
            port => word(port),
        })
    }
}

/// Its name or, failing that, itself as a sentence.
impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            return f.write_str(name);
        }
        let except = |ends: &Ends| {
            if ends.0.is_empty() {
                String::new()
            } else {
                format!(" (except {ends})")
            }
        };
        write!(f, "{}{}", self.from, except(&self.except_from))?;
        for (verb, to) in [("reaches", &self.reaches), ("never reaches", &self.never_reaches)] {
            if let Some(to) = to {
                write!(f, " {verb} {to}{}", except(&self.except_to))?;
            }
        }
        match self.ports_text() {
            Some(ports) => write!(f, " on {ports}"),
            None => Ok(()),
        }
    }
}

impl End {
    fn resolve(&self, resolver: &Resolver<'_>) -> anyhow::Result<Selection> {
        let text = match self {
            Self::Pods(query) => return Ok(Selection::Pods(query.clone())),
            Self::Text(text) => text.as_str(),
        };
        let (first, rest) = text.split_once('/').unwrap_or((text, ""));
        Ok(match (first, rest, parse_address(first)) {
            ("anyone", "", _) => Selection::Anyone,
            ("internet", "", _) => Selection::Internet,
            (_, "", Ok(address)) => Selection::Addresses(AddressSet::from_iter([address])),
            (_, _, Ok(_)) => Selection::Addresses(AddressSet::from_iter([parse_cidr(text)?])),
            ("*", "*", _) => Selection::Pods(PodQuery::default()),
            (namespace, "*", _) => Selection::Pods(PodQuery::in_namespace(namespace, Default::default())),
            _ => match (resolver.resolve(text), text.parse()) {
                (Ok(Target::Pods(pods, _)), _) => {
                    Selection::Named(pods.iter().map(|pod| pod.uid.clone()).collect())
                }
                (_, Ok(pattern)) => Selection::Domains(pattern),
                (Err(error), _) => return Err(error.into()),
                _ => bail!("{text} is a Service; name the workload behind it"),
            },
        })
    }
}

impl fmt::Display for Ends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.0.iter().map(|end| match end {
            End::Text(text) => text.clone(),
            End::Pods(query) => pods(query),
        });
        f.write_str(&Vec::from_iter(words).join(", "))
    }
}

/// An untagged enum would lose both the line and the name of an unknown key.
impl<'de> Deserialize<'de> for Ends {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EndsVisitor)
    }
}

struct EndsVisitor;

impl<'de> Visitor<'de> for EndsVisitor {
    type Value = Ends;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name, a CIDR, a mapping of labels, or a list of those")
    }

    fn visit_str<E>(self, text: &str) -> Result<Ends, E> {
        Ok(Ends(vec![End::Text(text.into())]))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Ends, A::Error> {
        let ByLabels {
            namespace,
            mut namespace_labels,
            labels,
        } = ByLabels::deserialize(MapAccessDeserializer::new(map))?;
        namespace_labels.extend(namespace.map(|name| (NAMESPACE_NAME_LABEL.into(), name)));
        let [namespaces, pods] = [namespace_labels, labels].map(|labels| {
            labels
                .iter()
                .map(|(key, value)| Requirement::equals(key, value))
                .collect()
        });
        Ok(Ends(vec![End::Pods(PodQuery { namespaces, pods })]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Ends, A::Error> {
        let mut ends = Vec::new();
        while let Some(Ends(more)) = items.next_element()? {
            ends.extend(more);
        }
        Ok(Ends(ends))
    }
}
