//! What `make bench` runs.

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    fairlead_bench::run(&clap::Parser::parse(), &mut std::io::stdout())
}

#[cfg(not(target_os = "linux"))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("the benchmarks need Linux network namespaces")
}
