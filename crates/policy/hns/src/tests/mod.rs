//! Properties of the ACLs for seeded random inputs. The verdicts come from testkit's model of HNS, which
//! parses ACLs as the stand-in DLL does and shares no code with this crate.

mod network_policies;
mod ordered_plans;
mod size;
mod tiers;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::plan::{NodePlan, Profile};
use fairlead_model::policy::ByDirection;
use fairlead_model::ports::Ports;
use fairlead_testkit::hns::Policy;
use serde_json::{Value, json};

use crate::acl::Acls;
use crate::compile::{Compiler, Installed};
use crate::endpoint::Endpoint;
use crate::{initial_acls, merge};

/// Compiles for a node that has no saved state.
fn compile_with(
    plan: &NodePlan,
    profile: &Profile,
    installed: &Acls,
    allows_by_default: &ByDirection<bool>,
) -> Acls {
    let compiler = Compiler {
        plan,
        retained: &RetainedPeers::default(),
        allow_to_node: &Ports::NONE,
    };
    let installed = Installed {
        acls: installed,
        compiled_from: None,
    };
    compiler.compile(profile, installed, allows_by_default)
}

/// Returns the policies of an endpoint that held `before`, once `compiled` is written to it.
fn write(compiled: &Acls, before: &[Policy]) -> Vec<Policy> {
    let endpoint = read(before);
    let request = merge::update_request(&merge::with_fallback(compiled, &endpoint), &endpoint);
    let mut request: Value = serde_json::from_str(&request).unwrap();
    serde_json::from_value(request["Settings"]["Policies"].take()).unwrap()
}

/// Returns the policies of an endpoint that Azure CNI creates from `conflist` and `initial`.
fn create(initial: &Acls, conflist: &[Policy]) -> Vec<Policy> {
    let ours = initial_acls::settings(initial)
        .into_iter()
        .map(|settings| Policy::new("ACL", settings));
    conflist.iter().cloned().chain(ours).collect()
}

fn read(policies: &[Policy]) -> Endpoint {
    Endpoint::parse(&json!({"Policies": policies}))
}
