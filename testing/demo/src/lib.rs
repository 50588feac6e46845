//! A tour of the roles with the real binary. Every rule and address in it is read back, and a step
//! whose result differs from its text ends the tour with an error.
#![cfg(target_os = "linux")]

mod default_deny;
mod guardrails;
mod ipam;
mod page;
mod policy;
mod snat;

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use fairlead_testkit::run;

use self::page::Page;

/// Runs the tour on the manifests in `examples`, and prints it to `out`.
pub fn show(fairlead: &Path, examples: &Path, out: &mut dyn Write) -> Result<()> {
    let mut page = Page::new(out);
    page.text("fairlead, in throwaway network namespaces with no route out. Commands run in the node's.")?;
    policy::show(fairlead, examples, &mut page)?;
    default_deny::show(fairlead, examples, &mut page)?;
    guardrails::show(fairlead, examples, &mut page)?;
    acls(fairlead, examples, &mut page)?;
    snat::show(fairlead, examples, &mut page)?;
    ipam::show(fairlead, examples, &mut page)?;
    Ok(page.text("Done. The namespaces go with this process; the host's rules were never touched.")?)
}

fn acls(fairlead: &Path, examples: &Path, page: &mut Page<'_>) -> io::Result<()> {
    page.step("On Windows, a NetworkPolicy becomes HNS ACLs")?;
    page.text("The policy allow-cidr lets 192.168.0.0/16 reach TCP 80 on pods with app=web.")?;
    let [cluster, policy] =
        ["cluster.yaml", "allow-cidr.yaml"].map(|file| examples.join(file).display().to_string());
    let arguments = ["compile", "-f", &cluster, "-f", &policy, "--target", "hns"];
    page.command(
        &format!("fairlead {}", arguments.join(" ")),
        &run(Command::new(fairlead).args(arguments)),
    )?;
    page.text("The CIDR is in the ACL itself, with no ipset. These ACLs were compiled, not applied.")
}
