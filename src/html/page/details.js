/** @import { Entry } from "./axis.js" */
/** @import { Connection } from "./data.js" */
/** @import { Matrix } from "./matrix.js" */
import { card, denialCard, fields, isolation, names, responsible } from "./cards.js";
import { count, element } from "./dom.js";
import { mark, verdict } from "./marks.js";

const MAX_CARDS = 40;

/**
 * Describes the selection: a cell, a heading, or nothing.
 * @param {Matrix} matrix
 * @param {Entry | undefined} from
 * @param {Entry | undefined} to
 */
export function describe(matrix, from, to) {
  if (from && to) return describeCell(matrix, from, to);
  const entry = from ?? to;
  if (entry) return describeHeading(matrix, entry);
  return [
    element("h2", "", "Select a cell"),
    element("p", "muted", "Each row connects to each column. A cell gives the ports and the allowing rules."),
    element("p", "muted", "Select a namespace to see its workloads."),
    ...matrix.data.peers.flatMap((peer) =>
      peer.namespace === null
        ? [card(element("h3", "", peer.name), element("p", "muted", peer.description))]
        : [],
    ),
  ];
}

/**
 * @param {Matrix} matrix
 * @param {Entry} from
 * @param {Entry} to
 */
function describeCell(matrix, from, to) {
  const { data } = matrix;
  const totals = matrix.totals(from, to);
  const parts = [element("h2", "", `${from.title} → ${to.title}`), element("p", "", verdict(totals))];
  if (totals.pairs === 0) {
    const scope =
      data.namespace === null ? "" : ` Only what starts or ends in ${data.namespace} was evaluated.`;
    parts.push(element("p", "muted", `There is no pair to evaluate here.${scope}`));
  } else if (totals.allowed === 0) {
    parts.push(denialCard(data, from, to));
  }
  parts.push(...connectionCards(matrix, matrix.within(data.connections, from.peers, to.peers)));
  for (const peer of new Set([from, to].map(({ peers }) => data.peers[peers[0]]))) {
    if (peer.namespace === null) parts.push(element("p", "muted", peer.description));
  }
  return parts;
}

/**
 * @param {Matrix} matrix
 * @param {Entry} entry
 */
function describeHeading(matrix, entry) {
  const { data } = matrix;
  const title = element("h2", "", entry.title);
  const peer = data.peers[entry.peers[0]];
  if (peer.namespace === null) return [title, element("p", "muted", peer.description)];
  const external = data.peers.flatMap(({ namespace }, index) => (namespace === null ? [index] : []));
  const exposure = [
    ...matrix.within(data.connections, external, entry.peers),
    ...matrix.within(data.connections, entry.peers, external),
  ];
  return [
    title,
    element("p", "muted", entry.type === "namespace" ? count(entry.peers.length, "workload") : entry.note),
    card(
      element("h3", "", "Isolated by"),
      fields(["Ingress", isolation(data, entry, "ingress")], ["Egress", isolation(data, entry, "egress")]),
    ),
    ...(exposure.length > 0 ? [element("h2", "", "Exposure"), ...connectionCards(matrix, exposure)] : []),
  ];
}

/**
 * @param {Matrix} matrix
 * @param {{ item: Connection, from: number[], to: number[] }[]} parts
 */
function connectionCards(matrix, parts) {
  const { data } = matrix;
  parts.sort((a, b) => Number(b.item.allPorts) - Number(a.item.allPorts));
  const cards = parts.slice(0, MAX_CARDS).map(({ item: connection, from, to }) => {
    const matches = matrix.within(data.matches, from, to);
    const rules = [...connection.rules, ...matches.flatMap(({ item }) => item.rules)];
    const totals = { pairs: 1, allowed: 1, onAllPorts: Number(connection.allPorts) };
    return card(
      element("h3", "", mark(totals), connection.ports),
      fields(
        ["From", [data.ends[connection.from].label ?? names(data, from)]],
        ["To", [data.ends[connection.to].label ?? names(data, to)]],
        ["Egress", responsible(data, "egress", from, rules)],
        ["Ingress", responsible(data, "ingress", to, rules)],
      ),
    );
  });
  if (parts.length > MAX_CARDS) {
    cards.push(element("p", "muted", `And ${parts.length - MAX_CARDS} more. Expand or search to narrow it.`));
  }
  return cards;
}
