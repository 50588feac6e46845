//! Reads objects of kinds that Kubernetes itself does not have: as workloads, or else as named gaps.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::digest::Digest;
use fairlead_model::inventory::{Gap, Hidden, Workload, WorkloadName};
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

use super::{Cursor, LiveScope, Pending, Reader};
use crate::kinds::{Category, Kind, Purpose};
use crate::shape::{self, Template};
use crate::{Diagnostic, DiagnosticKind, inventory, openshift, unsupported, warnings};

/// A change to one of these changes what a HelmRelease or the like installs.
const REFERABLE_KINDS: [&str; 6] = [
    "ConfigMap",
    "Secret",
    "OCIRepository",
    "GitRepository",
    "HelmRepository",
    "HelmChart",
];
/// `inventory` knows the labels that these groups' controllers add.
const KNOWN_GROUPS: [&str; 2] = ["kubevirt.io", "serving.knative.dev"];

/// References between objects, which can be followed only once all are read.
#[derive(Default)]
pub(super) struct References {
    /// Each workload has the one whose template it uses, as an Argo Rollout's `workloadRef` names it.
    templates: BTreeMap<WorkloadName, (WorkloadName, Cursor)>,
    of_gaps: BTreeMap<String, Vec<String>>,
    referable: BTreeMap<String, BTreeSet<Digest>>,
}

impl Reader {
    /// Returns false if the object has no bearing on pods or policies.
    pub(super) fn try_custom(
        &mut self,
        api_version: &str,
        kind: &str,
        value: &mut Value,
        cursor: &mut Cursor,
        pending: &mut Pending,
    ) -> Result<bool, FieldError> {
        let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
        if group == "kustomize.config.k8s.io" {
            let cause =
                "a kustomization is read only from a file named kustomization.yaml; give its directory";
            return Err(FieldError::new("kind", cause));
        }
        if self.purpose != Purpose::Analysis {
            return Ok(false);
        }
        if kind == "Template" && ["", "template.openshift.io"].contains(&group) {
            for (index, object) in openshift::objects(value).into_iter().enumerate() {
                let field_path = cursor.field_path.join(&format!("objects[{index}]"));
                let cursor = Cursor {
                    field_path,
                    ..cursor.clone()
                };
                self.read_object(object, Vec::new(), cursor, pending);
            }
            return Ok(true);
        }
        if REFERABLE_KINDS.contains(&kind)
            && let Some(reference) = shape::reference(&kind.into(), &value["metadata"]["name"])
        {
            let digests = self.references.referable.entry(reference).or_default();
            digests.insert(unsupported::digest(value));
        }

        let is_deployer = shape::is_deployer(group, kind) || shape::embeds_policy(value);
        let is_workload = !is_deployer
            && (value["spec"]["workloadRef"].is_object() && kind == "Rollout"
                || !shape::pod_templates(value, group).is_empty());
        if !is_deployer && !is_workload && !shape::has_operated_pods(value, group, kind) {
            return Ok(false);
        }
        // Knative's Service and Volcano's Job must not pass for Kubernetes's.
        let kind = match kind {
            "Service" | "Job" => format!("{kind}.{group}"),
            _ => kind.to_owned(),
        };
        let name = self.name(Kind::CUSTOM_WORKLOAD, value);
        let identity = name.clone().unwrap_or_else(|_| {
            let written = value["metadata"]["name"].as_str();
            ObjectName::new(self.default_namespace(), written.unwrap_or("(unnamed)"))
        });
        let object = format!("{kind} {identity}");
        cursor.object = Some(object.clone());
        cursor.namespace = Some(identity.namespace.clone());

        let mut gap = Gap {
            digest: Digest::of(&shape::network_fields(value).to_string()),
            hides: Hidden::In(identity.namespace.clone()),
        };
        let message = if is_deployer {
            let references = self.references.of_gaps.entry(object.clone()).or_default();
            references.extend(shape::references(value));
            gap.digest = unsupported::digest(value);
            let spec = &value["spec"];
            gap.hides = match spec["targetNamespace"]
                .as_str()
                .or(spec["destination"]["namespace"].as_str())
            {
                Some(namespace) => Hidden::In(namespace.into()),
                None if kind == "HelmRelease" => gap.hides,
                None => Hidden::Anywhere,
            };
            "the pods and policies that it installs are not read; render them, or ask the cluster".into()
        } else if is_workload {
            let workload = name.map(|name| WorkloadName { name, kind });
            match workload.and_then(|name| self.add_custom_workload(name, group, value, cursor, pending)) {
                Ok(true) => return Ok(true),
                Ok(false) => "its operator may give its pods more labels than its template has".into(),
                Err(error) => format!("its pods are left out, since they cannot be read: {error}"),
            }
        } else {
            "its operator creates pods that are not in the input; add them, or ask the cluster".into()
        };
        self.objects.gaps.insert(object, gap);
        pending.note(cursor, DiagnosticKind::Skipped, "", message);
        Ok(true)
    }

    /// Returns whether the labels of its pods are known.
    fn add_custom_workload(
        &mut self,
        name: WorkloadName,
        group: &str,
        value: &Value,
        cursor: &Cursor,
        pending: &mut Pending,
    ) -> Result<bool, FieldError> {
        let templates = shape::pod_templates(value, group);
        let reference = &value["spec"]["workloadRef"];
        if templates.is_empty() {
            let target = WorkloadName {
                name: ObjectName::new(
                    &name.name.namespace,
                    reference["name"].as_str().unwrap_or_default(),
                ),
                kind: reference["kind"].as_str().unwrap_or_default().into(),
            };
            self.references.templates.insert(name, (target, cursor.clone()));
            return Ok(true);
        }
        let are_labels_known = KNOWN_GROUPS.contains(&group)
            || ["DeploymentConfig", "Rollout"].contains(&&*name.kind)
            || templates.iter().all(|template| template.has_selector);
        let fields: Vec<_> = templates
            .into_iter()
            .map(|Template { field, .. }| field)
            .collect();
        let mut workload = inventory::workload(value, &name.kind, &fields)?;
        // These kinds are not listed in a cluster, so any template in a file may be a new one.
        workload.replaces_its_pods = are_labels_known && self.live.is_some();
        for (kind, warning) in fields.iter().flat_map(warnings::on_metadata) {
            pending.note(cursor, kind, &warning.field, &warning);
        }
        if self.objects.add_custom_workload(workload) {
            let message = "metadata.name: replaces an earlier one of that name";
            pending.note(cursor, DiagnosticKind::Replaced, "metadata.name", message);
        }
        Ok(are_labels_known)
    }

    /// What a file's object replaces is unknown if its namespace in the cluster could not be read.
    pub(super) fn note_if_out_of_view(
        &mut self,
        kind: Kind,
        name: &ObjectName,
        value: &Value,
        cursor: &Cursor,
        pending: &mut Pending,
    ) {
        let namespace = match kind.category {
            Category::Namespace => &name.name,
            _ => &name.namespace,
        };
        if matches!(&self.live, Some(LiveScope::Namespace(visible)) if visible != namespace) {
            let gap = Gap {
                digest: unsupported::digest(value),
                hides: Hidden::In(namespace.clone()),
            };
            self.objects
                .gaps
                .insert(cursor.object.clone().unwrap_or_default(), gap);
            let message =
                format!("you may not read the namespace {namespace}, so what this changes is unknown");
            pending.note(cursor, DiagnosticKind::Skipped, "", message);
        }
    }

    pub(super) fn resolve_references(&mut self) {
        let References {
            templates,
            of_gaps,
            referable,
        } = std::mem::take(&mut self.references);
        for (name, references) in of_gaps {
            let digests = references.iter().filter_map(|reference| referable.get(reference));
            if let Some(gap) = self.objects.gaps.0.get_mut(&name) {
                let parts = digests.flatten().chain([&gap.digest]).map(Digest::to_string);
                gap.digest = Digest::of(&parts.collect::<String>());
            }
        }
        for (name, (target, cursor)) in templates {
            let Some(source) = self.objects.workload(&target) else {
                let gap = Gap {
                    digest: Digest::of(&target.to_string()),
                    hides: Hidden::In(name.name.namespace.clone()),
                };
                self.objects.gaps.insert(name.to_string(), gap);
                self.diagnostics.push(Diagnostic {
                    kind: DiagnosticKind::Skipped,
                    location: cursor.location,
                    object: cursor.object,
                    namespace: cursor.namespace,
                    message: format!("its pods are left out, since the input has no {target}"),
                });
                continue;
            };
            let pods = source.templates.iter().take(1);
            let workload = Workload {
                templates: pods
                    .map(|pod| inventory::renamed(pod, &name.kind, &name.name.name))
                    .collect(),
                name,
                controller: None,
                on_windows: source.on_windows,
                replaces_its_pods: self.live.is_some(),
            };
            self.objects.add_custom_workload(workload);
        }
    }
}
