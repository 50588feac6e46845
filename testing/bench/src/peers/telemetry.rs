//! Azure NPM has no switch for its telemetry. Given a key at link time, it asks Azure's metadata service
//! and reports to Application Insights; with none, it does neither.

use anyhow::ensure;

/// Reads the settings that Go records in a binary, one to a line.
pub fn ensure_no_key(binary: &[u8]) -> anyhow::Result<()> {
    let lines = binary
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.strip_prefix(b"build\t"));
    let settings: Vec<_> = lines.map(String::from_utf8_lossy).collect();
    let mentions = |text| settings.iter().any(|setting| setting.contains(text));
    ensure!(
        mentions("-compiler="),
        "it has no record of a Go build, so it may hold a telemetry key"
    );
    ensure!(
        !mentions("-trimpath=true"),
        "-trimpath hides its linker flags, so it may hold a telemetry key"
    );
    ensure!(
        !mentions("aiMetadata"),
        "it was linked with a telemetry key, and would contact Azure"
    );
    Ok(())
}
