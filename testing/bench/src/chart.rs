//! A bar for each figure that has a target, as a share of the most that the target allows, with the
//! peers' bars under it.

use crate::report::{Figure, PeerMeasurement, Report, Target};

const WIDTH: usize = 980;
const LINE: usize = 20;
const BARS_START: f64 = 370.0;
const TARGET_LENGTH: f64 = 170.0;
/// In characters, of a reason that results.json gives whole.
const MAX_FAILURE: usize = 60;
/// In targets. A longer bar is cut off, and its label still gives the figure.
const MAX_BAR: f64 = 2.0;

pub fn draw(report: &Report) -> String {
    let mut lines = Vec::new();
    let next_baseline = |lines: &Vec<String>| (lines.len() + 2) * LINE;
    for measurement in &report.measurements {
        let title = measurement.row.title();
        let y = next_baseline(&lines);
        let server = Some(&measurement.server).filter(|server| *server != "none");
        let server = server.map(|server| format!(" ({server})")).unwrap_or_default();
        lines.push(format!(
            r#"<text x="10" y="{y}" font-weight="bold">{title}{server}</text>"#
        ));
        for figure in &measurement.figures {
            let Some(target) = figure.target else { continue };
            lines.extend(own_bar(figure, next_baseline(&lines)));
            for peer in report.peers_beside(measurement, figure) {
                lines.push(peer_bar(peer, target, next_baseline(&lines)));
            }
        }
    }
    let height = next_baseline(&lines);
    let target = BARS_START + TARGET_LENGTH;
    let lines = lines.join("\n");
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<title>Each figure as a share of its target; shorter is better</title>
<rect width="100%" height="100%" fill="white"/>
<text x="{target}" y="{LINE}" text-anchor="middle">target (shorter is better; bars stop at twice the target)</text>
{lines}
<line x1="{target}" x2="{target}" y1="26" y2="{height}" stroke="#444" stroke-dasharray="3"/>
</svg>
"##
    )
}

fn own_bar(figure: &Figure, y: usize) -> Option<String> {
    // A target can be zero.
    let share = figure.value / figure.limit()?.max(f64::MIN_POSITIVE);
    let words = figure.against_target()?;
    let name = &figure.name;
    let (colour, verdict) = if share <= 1.0 {
        ("#2b7bba", "")
    } else {
        ("#d95f02", ": missed")
    };
    Some(format!(
        r#"<text x="24" y="{y}">{name}</text>{}"#,
        bar(share, colour, &(words + verdict), y)
    ))
}

/// On the scale of fairlead's target, against the peer's own baseline.
fn peer_bar(peer: &PeerMeasurement, target: Target, y: usize) -> String {
    let drawn = peer.measurement.figures.first().and_then(|figure| {
        let words = match (target, &figure.baseline) {
            (Target::TimesBaseline(_), Some(baseline)) => format!("{:.2}×", figure.value / baseline.value),
            _ => format!("{:.2} {}", figure.value, figure.unit),
        };
        Some(bar(figure.value / figure.limit_under(target)?, "#999", &words, y))
    });
    let drawn = drawn.unwrap_or_else(|| {
        let cause = peer
            .failure
            .as_deref()
            .unwrap_or_default()
            .split([':', '('])
            .next()
            .unwrap_or_default();
        let cause: String = cause.chars().take(MAX_FAILURE).collect();
        bar(0.0, "none", &cause.replace('&', "&amp;").replace('<', "&lt;"), y)
    });
    format!(
        r##"<g fill="#555"><text x="48" y="{y}">{}</text>{drawn}</g>"##,
        peer.peer
    )
}

fn bar(share: f64, colour: &str, words: &str, y: usize) -> String {
    let length = share.clamp(0.0, MAX_BAR) * TARGET_LENGTH;
    let top = y - 11;
    let label = BARS_START + length.max(TARGET_LENGTH) + 6.0;
    format!(
        r#"<rect x="{BARS_START}" y="{top}" width="{length:.0}" height="13" fill="{colour}"/><text x="{label:.0}" y="{y}">{words}</text>"#
    )
}
