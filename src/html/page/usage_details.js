/** @import { Entry } from "./axis.js" */
/** @import { Flow, PortState, Span } from "./data.js" */
/** @import { Access, Usage } from "./usage.js" */
import { card, denialCard, fields, names, paged, responsible, workloads } from "./cards.js";
import { describe } from "./details.js";
import { count, element } from "./dom.js";
import { usageVerdict } from "./marks.js";

const CARDS_PER_PAGE = 5;
const LINES_PER_PAGE = 25;
const NOT_IN_MATRIX = "The input does not have this peer, so only its flows are shown.";
const BEFORE_DELETING =
  "A rule may allow other pairs too, so replay a change with “fairlead diff --flows” before you apply it. " +
  "The record lacks what a removed node saw, and what ended while an agent was down.";
const UNCERTAIN =
  "The record has flows that may have needed these ports: denied or exempt ones, or some whose other end it " +
  "cannot tell from this one.";

/**
 * Describes the selection with its flows: a cell, a heading, or nothing.
 * @param {Usage} usage
 * @param {Entry | undefined} from
 * @param {Entry | undefined} to
 */
export function describeUsage(usage, from, to) {
  if (from && to) return describeUsageCell(usage, from, to);
  const entry = from ?? to;
  if (!entry) return describeRecord(usage);
  const flows = flowSection(usage, usage.flowsOf(entry.peers.flatMap((peer) => usage.pairsOf(peer))), true);
  if (entry.isRecorded)
    return [element("h2", "", entry.title), element("p", "muted", NOT_IN_MATRIX), ...flows];
  const [title, subtitle, ...rest] = describe(usage.matrix, entry, undefined);
  return [title, subtitle, ...coverageCard(usage, entry.peers), ...rest, ...flows];
}

/** @param {Usage} usage */
function describeRecord(usage) {
  return [
    element("h2", "", "Select a cell"),
    element(
      "p",
      "muted",
      "Each row connects to each column. A cell gives its flows, and the rules that allow what was never used.",
    ),
    element("p", "muted", "Nothing is marked as never used unless the record would have had the flow."),
    ...coverageCard(usage, [...usage.data.coverage.keys()]),
  ];
}

/**
 * @param {Usage} usage
 * @param {Entry} from
 * @param {Entry} to
 */
function describeUsageCell(usage, from, to) {
  const totals = usage.totals(from, to);
  if (totals.pairs === 0 && totals.flows === 0) return describe(usage.matrix, from, to);
  const parts = [element("h2", "", `${from.title} → ${to.title}`), element("p", "", usageVerdict(totals))];
  if (totals.pairs === null) parts.push(element("p", "muted", NOT_IN_MATRIX));
  const isOfOnePair = [from, to].every(({ type, isRecorded }) => type === "workload" && !isRecorded);
  const flows = flowSection(usage, usage.flowsOf(usage.pairsIn(from, to)), !isOfOnePair);

  const spans = new Map([...usage.spansOf(from.peers, ["egress"]), ...usage.spansOf(to.peers, ["ingress"])]);
  const gaps = new Set([...usage.gapsOf(from.peers, "egress"), ...usage.gapsOf(to.peers, "ingress")]);
  const isRecorded =
    totals.pairs !== null &&
    from.peers.every((peer) => to.peers.every((other) => usage.matrix.isRecorded(peer, other)));
  const why = isRecorded ? [UNCERTAIN] : [...gaps].map((gap) => `Not recorded: ${gap}.`);
  /** @type {(state: PortState, title: string, before: string[], after?: string[]) => HTMLElement[]} */
  const accessSection = (state, title, before, after = []) => {
    const cards = paged(usage.access(from, to, state), CARDS_PER_PAGE, (each) =>
      accessCard(usage, each, state),
    );
    return cards.childElementCount > 0
      ? [section(title, ...before.map(hint), cards, ...after.map(hint))]
      : [];
  };
  const unused = accessSection("unused", "Never used", [...spans].map(spanText), [BEFORE_DELETING]);
  // Whoever clicks on a denial wants the flows, and whoever clicks on unused access wants the rule.
  parts.push(...(totals.attempts > 0 ? [...flows, ...unused] : [...unused, ...flows]));
  parts.push(...accessSection("unknown", "Use unknown", why), ...accessSection("used", "Used", []));
  const allowed = totals.used + totals.partly + totals.unused + totals.unknown;
  if (totals.pairs && allowed === 0) parts.push(denialCard(usage.matrix.data, from, to));
  return parts;
}

/**
 * @param {Usage} usage
 * @param {Access} access
 * @param {PortState} state
 */
function accessCard(usage, access, state) {
  const { matrix } = usage;
  const { data } = matrix;
  const { from, to, label } = access;
  const matches = access.isBare ? matrix.within(data.matches, from, to) : [];
  const rules = [...access.rules, ...matches.flatMap(({ item }) => item.rules)];
  /** @param {number} rule */
  const remarks = (rule) =>
    state === "unused" && usage.rulesInUse.has(rule)
      ? [element("div", "in-use", "Other flows use this rule")]
      : [];
  return card(
    element("h3", "", element("span", `mark ${state}`), access.ports),
    fields(
      ["From", [names(data, from) || (label ?? "")]],
      ["To", [names(data, to) || (label ?? "")]],
      ["Egress", responsible(data, "egress", from, rules, remarks)],
      ["Ingress", responsible(data, "ingress", to, rules, remarks)],
    ),
    ...(state === "unused" ? cautions(usage, access).map(hint) : []),
  );
}

/**
 * Says why something that was never used may still be needed.
 * @param {Usage} usage
 * @param {Access} access
 */
function cautions(usage, { from, to, ports }) {
  const { data } = usage.matrix;
  const ends = [...new Set([...from, ...to])].filter((peer) => data.peers[peer].namespace !== null);
  const cronJobs = ends.filter((peer) => workloads(data, [peer])[0].kind === "CronJob");
  const idle = ends.filter((peer) => usage.pairsOf(peer).every(({ flows }) => flows.length === 0));
  const found = [];
  if (cronJobs.length > 0) found.push(`A CronJob may not have run in this time: ${names(data, cronJobs)}.`);
  if (idle.length > 0) found.push(`No flow at all, so maybe not running: ${names(data, idle)}.`);
  if (ports === "TCP 53") found.push("DNS needs TCP only for large answers, which may be rare.");
  return found;
}

/**
 * @param {Usage} usage
 * @param {Flow[]} flows
 * @param {boolean} withEnds
 */
function flowSection(usage, flows, withEnds) {
  const { texts } = usage.data;
  /** @param {number} seconds */
  const time = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
  /** @param {Flow} flow */
  const draw = ({ from, to, port, verdict, count: number, first, last, note }) =>
    element(
      "div",
      verdict === "allowed" ? "flow" : "flow refused",
      element("div", "", element("strong", "", port), ` · ${verdict} · ${count(number, "time")}`),
      ...(withEnds ? [element("div", "", `${texts[from]} → ${texts[to]}`)] : []),
      ...(note === undefined ? [] : [element("div", "", texts[note])]),
      hint(`${time(first)} to ${time(last)} UTC`),
    );
  return flows.length > 0
    ? [section(count(flows.length, "flow"), paged(flows.values(), LINES_PER_PAGE, draw))]
    : [];
}

/**
 * @param {Usage} usage
 * @param {number[]} peers
 */
function coverageCard(usage, peers) {
  /** @type {(title: string, lines: HTMLElement[]) => HTMLElement[]} */
  const list = (title, lines) =>
    lines.length > 0
      ? [
          card(
            element("h3", "", title),
            paged(lines.values(), CARDS_PER_PAGE, (line) => line),
          ),
        ]
      : [];
  const spans = usage.spansOf(peers).map(([namespace, { text }]) => hint(`${namespace}: ${text}`));
  const gaps = new Set([...usage.gapsOf(peers, "egress"), ...usage.gapsOf(peers, "ingress")]);
  const reasons = [...gaps].map((gap) => element("p", "hint sentence", `${gap}.`));
  return [...list("Not recorded", reasons), ...list("Recorded", spans)];
}

/** @param {[string, Span]} span */
function spanText([namespace, { text }]) {
  return `In the record of ${namespace}: ${text}.`;
}

/**
 * @param {string} title
 * @param {...Node} children
 */
function section(title, ...children) {
  const created = element(
    "details",
    "section",
    element("summary", "", title),
    element("div", "stack", ...children),
  );
  created.toggleAttribute("open", true);
  return created;
}

/** @param {string} text */
function hint(text) {
  return element("p", "hint", text);
}
