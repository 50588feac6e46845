//! What `make demo` runs.

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [fairlead, examples] = arguments.as_slice() else {
        anyhow::bail!("usage: fairlead-demo FAIRLEAD_BINARY EXAMPLES_DIR");
    };
    fairlead_demo::show(fairlead.as_ref(), examples.as_ref(), &mut std::io::stdout())
}

#[cfg(not(target_os = "linux"))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("the demo needs Linux network namespaces")
}
