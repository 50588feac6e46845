//! Figures with their baselines and targets, as results.json holds them.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io, thread};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::usage::proc_field;
use crate::{Options, Row};

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Report {
    pub measurements: Vec<Measurement>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<PeerMeasurement>,
}

/// What a peer did under one load, in one row.
#[derive(Debug, Deserialize, Serialize)]
pub struct PeerMeasurement {
    pub peer: String,
    /// The name of fairlead's figure that the first figure here compares with.
    pub beside: String,
    /// Why there are no figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    #[serde(flatten)]
    pub measurement: Measurement,
}

/// One run of one row.
#[derive(Debug, Deserialize, Serialize)]
pub struct Measurement {
    pub row: Row,
    pub server: String,
    pub conditions: Conditions,
    pub figures: Vec<Figure>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Conditions {
    quick: bool,
    binary_bytes: u64,
    processor: String,
    cores: usize,
    memory: String,
    kernel: String,
    /// Over the minute before the row began.
    load_average: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Figure {
    pub name: String,
    pub value: f64,
    pub unit: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
    /// This is set where the number of samples depends on the agent's speed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<usize>,
}

/// In the unit of its figure.
#[derive(Debug, Deserialize, Serialize)]
pub struct Baseline {
    pub name: String,
    pub value: f64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    AtMost(f64),
    TimesBaseline(f64),
    AboveBaseline(f64),
}

impl Report {
    /// A file that is not there is an empty report.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let report = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        report.with_context(|| format!("cannot read the earlier results in {}", path.display()))
    }

    /// Replaces any measurement of the same row on the same server.
    pub fn put(&mut self, new: Measurement) {
        self.measurements
            .retain(|old| (old.row, &old.server) != (new.row, &new.server));
        self.measurements.push(new);
        self.measurements
            .sort_by(|a, b| (a.row, &a.server).cmp(&(b.row, &b.server)));
    }

    /// Replaces any of the same peer beside the same figure.
    pub fn put_peer(&mut self, new: PeerMeasurement) {
        self.peers.retain(|old| old.key() != new.key());
        self.peers.push(new);
        self.peers.sort_by(|a, b| a.key().cmp(&b.key()));
    }

    pub fn peers_beside(
        &self,
        ours: &Measurement,
        figure: &Figure,
    ) -> impl Iterator<Item = &PeerMeasurement> {
        self.peers
            .iter()
            .filter(|peer| peer.key().0 == (ours.row, &ours.server, &figure.name))
    }
}

impl PeerMeasurement {
    fn key(&self) -> ((Row, &str, &str), &str) {
        (
            (self.measurement.row, &self.measurement.server, &self.beside),
            &self.peer,
        )
    }
}

impl Conditions {
    pub fn now(options: &Options, binary: &Path) -> Self {
        let read = |path| fs::read_to_string(path).expect("read /proc");
        let load_average = read("/proc/loadavg")
            .split(' ')
            .next()
            .and_then(|text| text.parse().ok());
        Self {
            quick: options.quick,
            binary_bytes: fs::metadata(binary).expect("find the binary").len(),
            processor: proc_field("cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into()),
            cores: thread::available_parallelism().map_or(1, usize::from),
            memory: proc_field("meminfo", "MemTotal").unwrap_or_default(),
            kernel: read("/proc/sys/kernel/osrelease")
                .split(['-', '\n'])
                .take(1)
                .collect(),
            load_average: load_average.expect("a load average"),
        }
    }
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &str) -> Self {
        Self {
            name: name.into(),
            value: rounded(value),
            unit: unit.into(),
            baseline: None,
            target: None,
            samples: None,
        }
    }

    pub fn with_baseline(self, name: impl Into<String>, value: f64) -> Self {
        Self {
            baseline: Some(Baseline {
                name: name.into(),
                value: rounded(value),
            }),
            ..self
        }
    }

    pub fn target(self, target: Target) -> Self {
        Self {
            target: Some(target),
            ..self
        }
    }

    pub fn samples(self, count: usize) -> Self {
        Self {
            samples: Some(count),
            ..self
        }
    }

    /// The highest value that meets the target.
    pub fn limit(&self) -> Option<f64> {
        self.limit_under(self.target?)
    }

    pub fn limit_under(&self, target: Target) -> Option<f64> {
        let baseline = self.baseline.as_ref().map(|baseline| baseline.value);
        Some(match target {
            Target::AtMost(limit) => limit,
            Target::TimesBaseline(factor) => baseline? * factor,
            Target::AboveBaseline(margin) => baseline? + margin,
        })
    }

    /// The figure in its target's terms, and that target.
    pub fn against_target(&self) -> Option<String> {
        let Self { value, unit, .. } = self;
        let baseline = self.baseline.as_ref().map(|baseline| baseline.value);
        Some(match self.target? {
            Target::AtMost(limit) => format!("{value:.2} {unit}, target {limit}"),
            Target::TimesBaseline(factor) => format!("{:.2}×, target {factor}×", value / baseline?),
            Target::AboveBaseline(margin) => format!("{:+.2} {unit}, target +{margin}", value - baseline?),
        })
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            row,
            server,
            conditions,
            figures,
        } = self;
        writeln!(
            f,
            "{} (server: {server}; load average {})",
            row.title(),
            conditions.load_average
        )?;
        for figure in figures {
            write!(f, "  {:<50} {:>9.3} {}", figure.name, figure.value, figure.unit)?;
            if let Some(Baseline { name, value }) = &figure.baseline {
                write!(f, "; {name} {value:.3}")?;
            }
            if let Some((words, limit)) = figure.against_target().zip(figure.limit()) {
                write!(
                    f,
                    "; {words}: {}",
                    if figure.value <= limit { "met" } else { "MISSED" }
                )?;
            }
            if let Some(count) = figure.samples {
                write!(f, "; {count} samples")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Display for PeerMeasurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.peer, self.measurement)?;
        if let Some(failure) = &self.failure {
            writeln!(f, "  {:<50} NO FIGURE: {failure}", self.beside)?;
        }
        Ok(())
    }
}

fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// By nearest rank, so it is always one of the samples.
pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

pub fn median(samples: &[f64]) -> f64 {
    percentile(samples, 50)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [50, 99, 100].map(|percent| percentile(&samples, percent)),
            [100.0, 198.0, 200.0]
        );
        assert_eq!(median(&[3.0, 1.0, 2.0]), 2.0);
    }

    #[test]
    fn a_limit_follows_from_the_target_and_the_baseline() {
        let limit = |target| {
            Figure::new("it", 9.0, "ms")
                .with_baseline("bare", 4.0)
                .target(target)
                .limit()
        };
        let targets = [
            Target::AtMost(2.0),
            Target::TimesBaseline(2.0),
            Target::AboveBaseline(2.0),
        ];
        assert_eq!(targets.map(limit), [Some(2.0), Some(8.0), Some(6.0)]);
    }
}
