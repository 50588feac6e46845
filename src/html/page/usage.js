/** @import { Entry } from "./axis.js" */
/** @import { Direction, Pair, PortState, RecordedPeer, State, UsageData } from "./data.js" */
/** @import { Matrix } from "./matrix.js" */

/**
 * How many of a cell's pairs are in each state, have denied attempts, and have flows. `pairs` is `null` if an end is
 * not in the matrix.
 * @typedef {Record<State | "attempts" | "flows", number> & { pairs: number | null }} UsageTotals
 */

/**
 * Ports that each of `from` may reach on each of `to`. With `isBare`, the matrix's matches have further rules.
 * @typedef {object} Access
 * @property {number[]} from
 * @property {number[]} to
 * @property {string} ports
 * @property {string | null} label
 * @property {number[]} rules
 * @property {boolean} [isBare]
 */

/** Lays the pairs that have flows over the matrix. */
export class Usage {
  /** @type {Record<Direction, Map<number, Pair>[]>} */
  #pairs;
  /** @type {WeakMap<Entry, Set<number>>} */
  #members = new WeakMap();

  /**
   * @param {Matrix} matrix
   * @param {UsageData} data
   */
  constructor(matrix, data) {
    this.matrix = matrix;
    this.data = data;
    this.rulesInUse = new Set(data.rulesInUse);
    this.#pairs = { egress: [], ingress: [] };
    for (let peer = 0; peer < data.coverage.length + data.recordedPeers.length; peer++) {
      this.#pairs.egress.push(new Map());
      this.#pairs.ingress.push(new Map());
    }
    for (const pair of data.pairs) {
      this.#pairs.egress[pair.from].set(pair.to, pair);
      this.#pairs.ingress[pair.to].set(pair.from, pair);
    }
  }

  /**
   * Returns those that have a flow in this direction, with their positions.
   * @param {Direction} direction
   */
  recordedPeers(direction) {
    /** @type {[number, RecordedPeer][]} */
    const all = this.data.recordedPeers.map((peer, index) => [this.data.coverage.length + index, peer]);
    return all.filter(([peer]) => this.#pairs[direction][peer].size > 0);
  }

  /**
   * @param {Entry} from
   * @param {Entry} to
   * @returns {UsageTotals}
   */
  totals(from, to) {
    const base = from.isRecorded || to.isRecorded ? null : this.matrix.totals(from, to);
    const unused = base?.recorded ?? 0;
    const unknown = (base?.allowed ?? 0) - unused;
    const totals = { used: 0, partly: 0, unused, unknown, denied: 0, attempts: 0, flows: 0 };
    for (const pair of this.pairsIn(from, to)) {
      if (pair.parts.length > 0) totals[this.matrix.isRecorded(pair.from, pair.to) ? "unused" : "unknown"]--;
      totals[pair.state]++;
      if (pair.attempts) totals.attempts++;
      if (pair.flows.length > 0) totals.flows++;
    }
    return { ...totals, pairs: base?.pairs ?? null };
  }

  /**
   * @param {Entry} from
   * @param {Entry} to
   */
  pairsIn(from, to) {
    const isByRow = from.peers.length <= to.peers.length;
    const [few, many] = isByRow ? [from, to] : [to, from];
    const members = this.#members.get(many) ?? new Set(many.peers);
    this.#members.set(many, members);
    const found = [];
    for (const peer of few.peers) {
      for (const [other, pair] of this.#pairs[isByRow ? "egress" : "ingress"][peer]) {
        if (members.has(other)) found.push(pair);
      }
    }
    return found;
  }

  /**
   * Returns the pairs that a peer is an end of.
   * @param {number} peer
   */
  pairsOf(peer) {
    return [...this.#pairs.egress[peer].values(), ...this.#pairs.ingress[peer].values()];
  }

  /**
   * Returns each flow once, the denied ones first and then the latest.
   * @param {Pair[]} pairs
   */
  flowsOf(pairs) {
    const flows = [...new Set(pairs.flatMap((pair) => pair.flows))].map((flow) => this.data.flows[flow]);
    return flows.sort(
      (a, b) => Number(a.verdict === "allowed") - Number(b.verdict === "allowed") || b.last - a.last,
    );
  }

  /**
   * Yields what a cell allows that is in one state.
   * @param {Entry} from
   * @param {Entry} to
   * @param {PortState} state
   * @returns {Generator<Access>}
   */
  *access(from, to, state) {
    for (const pair of this.pairsIn(from, to)) {
      for (const part of pair.parts.map((part) => this.data.parts[part])) {
        if (part.state === state) yield { ...part, from: [pair.from], to: [pair.to] };
      }
    }
    if (state === "used" || from.isRecorded || to.isRecorded) return;
    const { matrix } = this;
    /** @type {(source: number, destination: number) => boolean} */
    const isWanted = (source, destination) =>
      matrix.isRecorded(source, destination) === (state === "unused") &&
      matrix.isPair(source, destination) &&
      !this.#pairs.egress[source].has(destination);
    for (const part of matrix.within(matrix.data.connections, from.peers, to.peers)) {
      const { ports, rules, isException } = part.item;
      if (isException) continue;
      const labels = [part.item.from, part.item.to].flatMap((end) => matrix.data.ends[end].label ?? []);
      const shared = { ports, rules, label: labels.join(" → ") || null, isBare: true };
      const isByRow = part.from.length <= part.to.length;
      for (const peer of isByRow ? part.from : part.to) {
        const ends = isByRow
          ? { from: [peer], to: part.to.filter((other) => isWanted(peer, other)) }
          : { from: part.from.filter((other) => isWanted(other, peer)), to: [peer] };
        if (ends.from.length > 0 && ends.to.length > 0) yield { ...shared, ...ends };
      }
    }
  }

  /**
   * Returns the spans of the namespaces in which one of these peers is fully recorded.
   * @param {number[]} peers
   * @param {Direction[]} directions
   */
  spansOf(peers, directions = ["egress", "ingress"]) {
    const recorded = peers.filter((peer) =>
      directions.some((each) => this.data.coverage[peer]?.[each].length === 0),
    );
    const namespaces = new Set(recorded.map((peer) => this.matrix.data.peers[peer].namespace));
    return this.data.spans.filter(([namespace]) => namespaces.has(namespace));
  }

  /**
   * Returns why the record may lack flows of these peers.
   * @param {number[]} peers
   * @param {Direction} direction
   */
  gapsOf(peers, direction) {
    const gaps = new Set(peers.flatMap((peer) => this.data.coverage[peer]?.[direction] ?? []));
    return [...gaps].map((gap) => this.data.texts[gap]);
  }
}
