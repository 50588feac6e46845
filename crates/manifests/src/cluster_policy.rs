//! Finds what is wrong with a ClusterNetworkPolicy.

use fairlead_k8s::decode::cluster_policy::rejections;
use fairlead_k8s::decode::field::Field;
use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use serde_json::Value;

use crate::DiagnosticKind;
use crate::warnings::{Warning, fields_other_than, on_policy_name};

pub(crate) fn warnings(object: &Value, policy: &ClusterNetworkPolicy) -> Vec<Warning> {
    let faults = (policy.faults.iter()).map(|fault| (DiagnosticKind::InvalidPolicy, fault.clone()));
    let rejected = (rejections(object).into_iter()).map(|error| (DiagnosticKind::Rejected, error));
    let mut unknown = unknown_fields(&Field::root(object));
    unknown.retain(|(_, error)| policy.faults.iter().all(|fault| fault.field != error.field));
    (faults.chain(rejected))
        .chain(on_policy_name(&policy.name.name))
        .chain(unknown)
        .collect()
}

/// An unknown field of a subject, a peer or a protocol is a fault, so only the levels above them are checked here.
fn unknown_fields(object: &Field<'_>) -> Vec<Warning> {
    let mut warnings = fields_other_than(object, "apiVersion kind metadata spec status");
    let Ok(spec) = object.get("spec") else {
        return warnings;
    };
    warnings.extend(fields_other_than(&spec, "tier priority subject ingress egress"));
    for (key, known) in [
        ("ingress", "name action from protocols"),
        ("egress", "name action to protocols"),
    ] {
        for rule in spec.get(key).and_then(|rules| rules.items()).unwrap_or_default() {
            warnings.extend(fields_other_than(&rule, known));
        }
    }
    warnings
}

#[cfg(test)]
mod tests {
    use fairlead_model::ObjectName;
    use fairlead_model::policy::Direction;

    use super::*;
    use crate::{LoadError, Purpose, Reader, Snapshot};

    const GUARD: &str = "\
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard}
spec:
  tier: Admin
  priority: 1
  subject: {namespaces: {}}
  egress:
    - {action: Pass, to: [{namespaces: {}}]}
    - {action: Deny, to: [{networks: [192.0.2.0/24]}]}
";

    fn read(purpose: Purpose, text: &str) -> Result<Snapshot, LoadError> {
        let mut reader = Reader::new(purpose, Some("shop".into()));
        reader.read_text("guard.yaml", text);
        reader.finish()
    }

    #[test]
    fn is_read_with_the_lines_of_its_rules_and_no_namespace() {
        let snapshot = read(Purpose::Enforcement, GUARD).unwrap();
        let name = ObjectName::cluster_scoped("guard");
        assert_eq!(snapshot.cluster_policies[0].name, name);
        assert_eq!(
            snapshot.location(&name, Some((Direction::Egress, 1))).line,
            Some(10)
        );
        assert!(snapshot.warnings.is_empty() && snapshot.unsupported.is_empty());
        assert_eq!(snapshot.namespaces, []);
    }

    #[test]
    fn kinds_of_other_groups_and_of_v1alpha1_stay_unsupported() {
        for (ours, theirs) in [
            ("policy.networking.k8s.io", "crd.antrea.io"),
            ("policy.networking.k8s.io", "networking.k8s.aws"),
            ("kind: Cluster", "kind: Admin"),
        ] {
            let snapshot = read(Purpose::Enforcement, &GUARD.replace(ours, theirs)).unwrap();
            assert_eq!(
                (snapshot.cluster_policies.len(), snapshot.unsupported.found.len()),
                (0, 1)
            );
        }
    }

    #[test]
    fn leftovers_of_v1alpha1_and_misspelt_kinds_are_errors() {
        for (right, wrong, field) in [
            (
                "action: Pass,",
                "action: Pass, ports: [],",
                "spec.egress[0].ports",
            ),
            ("action: Pass", "action: Allow", "spec.egress[0].action"),
            (
                "subject: {namespaces: {}}",
                "subject: {namespaces: {namespaceSelector: {}}}",
                "spec.subject.namespaces.namespaceSelector",
            ),
            ("v1alpha2", "v1alpha1", "apiVersion"),
            ("NetworkPolicy", "NetworkPolcy", "kind"),
        ] {
            let error = read(Purpose::Analysis, &GUARD.replace(right, wrong)).unwrap_err();
            assert!(error.diagnostics[0].message.starts_with(field), "{error}");
        }
    }

    #[test]
    fn a_misspelt_field_and_a_duplicate_are_reported() {
        let text = GUARD.replace("action: Pass,", "action: Pass, protocol: [],");
        let snapshot = read(Purpose::Enforcement, &text.replace("[192", "[192.0.2.0/24, 192")).unwrap();
        let kinds = Vec::from_iter(snapshot.warnings.iter().map(|warning| warning.kind));
        assert_eq!(kinds, [DiagnosticKind::Rejected, DiagnosticKind::UnknownField]);
    }
}
