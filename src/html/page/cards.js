/** @import { Entry } from "./axis.js" */
/** @import { Data, Direction } from "./data.js" */
import { count, element } from "./dom.js";

const MAX_NAMES = 6;
const MAX_SOURCES = 20;

/**
 * @param {Data} data
 * @param {number[]} peers
 */
export function names(data, peers) {
  const shown = workloads(data, peers.slice(0, MAX_NAMES));
  const more = peers.length > MAX_NAMES ? ` and ${peers.length - MAX_NAMES} more` : "";
  return shown.map(({ namespace, name }) => `${namespace}/${name}`).join(", ") + more;
}

/**
 * @param {Data} data
 * @param {Entry} entry
 * @param {Direction} direction
 */
export function isolation(data, { peers }, direction) {
  const policies = workloads(data, peers).flatMap(({ isolatedBy }) => isolatedBy);
  return responsible(data, direction, peers, policies);
}

/**
 * Lists the policies or rules of one direction, and says how many of the peers have no policy for it.
 * @param {Data} data
 * @param {Direction} direction
 * @param {number[]} peers
 * @param {number[]} sources
 * @param {(source: number) => Node[]} remarks
 */
export function responsible(data, direction, peers, sources, remarks = () => []) {
  /** @param {number} source */
  const applies = (source) => data.sources[source].direction === direction;
  const all = [...new Set(sources)].filter(applies);
  const lines = all.slice(0, MAX_SOURCES).map((source) => {
    const { name, location } = data.sources[source];
    return element("div", "", name, element("code", "", location), ...remarks(source));
  });
  if (all.length > MAX_SOURCES) lines.push(element("div", "muted", `and ${all.length - MAX_SOURCES} more`));
  const open = workloads(data, peers).filter(({ isolatedBy }) => !isolatedBy.some(applies)).length;
  if (open === 0) return lines;
  return [...lines, open === peers.length ? "Not isolated" : `${count(open, "workload")} not isolated`];
}

/**
 * @param {Data} data
 * @param {number[]} peers
 */
export function workloads(data, peers) {
  return peers.map((index) => data.peers[index]).filter((peer) => peer.namespace !== null);
}

/** @param {...[string, (Node | string)[]]} pairs */
export function fields(...pairs) {
  const filled = pairs.filter(([, value]) => value.length > 0);
  return element(
    "dl",
    "",
    ...filled.flatMap(([term, value]) => [element("dt", "", term), element("dd", "", ...value)]),
  );
}

/** @param {...Node} children */
export function card(...children) {
  return element("section", "card", ...children);
}

/**
 * @param {Data} data
 * @param {Entry} from
 * @param {Entry} to
 */
export function denialCard(data, from, to) {
  return card(
    element("h3", "", "Isolated by"),
    fields(["Egress", isolation(data, from, "egress")], ["Ingress", isolation(data, to, "ingress")]),
  );
}

/**
 * Draws the first items, and a button for the next ones. The others are not even made until then.
 * @template T
 * @param {Iterator<T>} items
 * @param {number} size
 * @param {(item: T) => Node} draw
 */
export function paged(items, size, draw) {
  const list = element("div", "stack");
  const button = element("button", "", "Show more");
  let next = items.next();
  const extend = () => {
    for (let drawn = 0; drawn < size && !next.done; drawn++) {
      button.before(draw(next.value));
      next = items.next();
    }
    if (next.done) button.remove();
  };
  button.addEventListener("click", extend);
  list.append(button);
  extend();
  return list;
}
