//! How the time and memory of `compile`, `explain`, `check` and `diff` grow with their input.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_testkit::{Process, TIMEOUT};

use super::Figures;
use crate::load::{Load, NODE, OPEN_PORT, SERVER};
use crate::report::{Figure, Target, median, millis};
use crate::{Context, usage};

/// A child's own peak shows only while it lives: the one that `wait` reports may be its parent's.
const POLL: Duration = Duration::from_millis(1);

pub fn measure(context: &Context<'_>) -> Figures {
    let large = context.size(
        Load::STANDARD,
        Load {
            pods: 200,
            namespaces: 10,
            ..Load::SMALL
        },
    );
    let Load {
        pods,
        local_pods,
        namespaces,
        policies,
        ..
    } = large;
    let small = Load {
        pods: pods / 10,
        local_pods: local_pods / 10,
        namespaces: namespaces / 10,
        policies: policies / 10,
        ..large
    };
    let dir = tempfile::tempdir().expect("create a temporary directory");
    let inputs = [small, large].map(|load| {
        let items: Vec<_> = load.objects().map(|object| object.json).collect();
        let list = format!(
            "{{\"apiVersion\":\"v1\",\"kind\":\"List\",\"items\":[\n{}\n]}}",
            items.join(",\n")
        );
        let path = dir.path().join(format!("{}.json", load.pods));
        fs::write(&path, list).expect("write the input");
        path
    });

    let port = format!("{OPEN_PORT}/udp");
    let server = SERVER.to_string();
    let explain = [
        "explain",
        "--from",
        "probe/stranger",
        "--to",
        "probe/server",
        "--port",
        &port,
    ];
    let commands: [(&[&str], _, &str); 3] = [
        (&["compile", "--node", NODE, "--target", "nftables"], 0, &server),
        (&explain, 1, "probe/server"),
        (&["check"], 0, ""),
    ];
    let mut figures = Vec::new();
    for (arguments, code, mentions) in commands {
        // The sizes take turns, since the machine's speed drifts by more than the target's margin.
        let once = |input: &PathBuf| {
            let arguments = [arguments, &["-f", input.to_str().expect("a UTF-8 path")]].concat();
            run(&context.options.fairlead, &arguments, code, mentions)
        };
        let rounds: Vec<_> = (0..context.size(5, 1))
            .map(|_| inputs.each_ref().map(once))
            .collect();
        let [small_costs, large_costs] = [0, 1].map(|size| {
            let (times, peaks): (Vec<_>, Vec<_>) = rounds.iter().map(|round| round[size]).unzip();
            [median(&times), median(&peaks)]
        });
        for (part, (name, unit)) in [("time", "ms"), ("memory", "MiB")].into_iter().enumerate() {
            let figure = Figure::new(
                format!("{}, {pods} pods: {name}", arguments[0]),
                large_costs[part],
                unit,
            );
            let figure = figure.with_baseline(format!("{} pods", small.pods), small_costs[part]);
            figures.push(figure.target(Target::TimesBaseline(12.0)));
        }
    }
    figures.extend(super::diff::measure(context));
    Ok(figures)
}

/// Milliseconds and MiB, of a run that must exit with `code` and print `mentions`.
pub(super) fn run(fairlead: &Path, arguments: &[&str], code: i32, mentions: &str) -> (f64, f64) {
    let start = Instant::now();
    let mut peak = 0.0;
    let mut process = Process::spawn(arguments[0], Command::new(fairlead).args(arguments));
    while process.exit_status().is_none() {
        peak = usage::peak_resident(process.pid()).unwrap_or(peak);
        assert!(start.elapsed() < 5 * TIMEOUT, "{arguments:?} does not end");
        sleep(POLL);
    }
    let took = start.elapsed();
    assert_eq!(
        process.exit_status().and_then(|status| status.code()),
        Some(code),
        "{arguments:?}"
    );
    assert!(
        process.output().contains(mentions),
        "{arguments:?} does not mention {mentions}"
    );
    (millis(took), peak)
}
