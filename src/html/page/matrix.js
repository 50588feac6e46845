/** @import { Connection, Data, Match } from "./data.js" */
/** @import { Entry } from "./axis.js" */

/**
 * How many of a cell's pairs were evaluated, are allowed, are allowed on all ports, and are allowed and recorded.
 * @typedef {{ pairs: number, allowed: number, onAllPorts: number, recorded: number }} Totals
 */

const SOME_PORTS = 1;
const ALL_PORTS = 2;
const MAX_CACHED_ROWS = 256;

/** Looks up the connections of a cell. A row is counted only once it is in view. */
export class Matrix {
  /** @type {Connection[][]} */
  #outgoing;
  /** @type {number[][]} */
  #endsOfGroup;
  /** @type {number[][]} */
  #groupsOfPeer;
  /** @type {Map<Entry, Record<keyof Totals, Uint32Array>>} */
  #rows = new Map();

  /** @param {Data} data */
  constructor(data) {
    this.data = data;
    this.#outgoing = data.ends.map(() => []);
    this.#endsOfGroup = data.groups.map(() => []);
    this.#groupsOfPeer = data.peers.map(() => []);
    for (const [group, peers] of data.groups.entries()) {
      for (const peer of peers) this.#groupsOfPeer[peer].push(group);
    }
    for (const [end, { groups }] of data.ends.entries()) {
      for (const group of groups) this.#endsOfGroup[group].push(end);
    }
    for (const connection of data.connections) this.#outgoing[connection.from].push(connection);
  }

  /**
   * @param {Entry} from
   * @param {Entry} to
   * @returns {Totals}
   */
  totals(from, to) {
    const row = this.#row(from);
    /** @param {Uint32Array} counts */
    const sum = (counts) => to.peers.reduce((total, peer) => total + counts[peer], 0);
    return {
      pairs: sum(row.pairs),
      allowed: sum(row.allowed),
      onAllPorts: sum(row.onAllPorts),
      recorded: sum(row.recorded),
    };
  }

  /**
   * Whether a record of flows would have any connection of the pair.
   * @param {number} from
   * @param {number} to
   */
  isRecorded(from, to) {
    const source = this.data.usage?.coverage[from];
    const destination = this.data.usage?.coverage[to];
    if (source?.hostNetwork || destination?.hostNetwork) return false;
    return source?.egress.length === 0 || destination?.ingress.length === 0;
  }

  /**
   * Returns the connections or matches that a cell has a part in, each with its peers in the cell.
   * @template {Match} T
   * @param {T[]} list
   * @param {number[]} from
   * @param {number[]} to
   */
  within(list, from, to) {
    const sources = this.#restrict(from);
    const destinations = this.#restrict(to);
    return list
      .map((item) => ({ item, from: sources[item.from], to: destinations[item.to] }))
      .filter((part) => part.from.some((source) => part.to.some((peer) => this.isPair(source, peer))));
  }

  /**
   * Returns, for each end, those of the peers that are in it.
   * @param {number[]} peers
   */
  #restrict(peers) {
    /** @type {number[][]} */
    const members = this.data.ends.map(() => []);
    for (const peer of peers) {
      for (const end of this.#endsOf(peer)) members[end].push(peer);
    }
    return members;
  }

  /** @param {number} peer */
  #endsOf(peer) {
    return this.#groupsOfPeer[peer].flatMap((group) => this.#endsOfGroup[group]);
  }

  /**
   * A lone pod does not connect to itself, and with `-n` other namespaces' pairs were not evaluated.
   * @param {number} from
   * @param {number} to
   */
  isPair(from, to) {
    const { peers, namespace } = this.data;
    const source = peers[from];
    const destination = peers[to];
    if (source.namespace === null && destination.namespace === null) return true;
    if (from === to && source.namespace !== null && !source.hasReplicas) return false;
    return namespace === null || source.namespace === namespace || destination.namespace === namespace;
  }

  /** @param {Entry} entry */
  #row(entry) {
    const cached = this.#rows.get(entry);
    if (cached) return cached;
    const size = this.data.peers.length;
    const row = {
      pairs: new Uint32Array(size),
      allowed: new Uint32Array(size),
      onAllPorts: new Uint32Array(size),
      recorded: new Uint32Array(size),
    };
    for (const from of entry.peers) {
      const reach = this.#reach(from);
      for (let to = 0; to < size; to++) {
        if (!this.isPair(from, to)) continue;
        // Between external peers, only what a policy of the input allows is known.
        if (reach[to] === 0 && entry.type === "external" && this.data.peers[to].namespace === null) continue;
        row.pairs[to]++;
        if (reach[to] !== 0) row.allowed[to]++;
        if (reach[to] & ALL_PORTS) row.onAllPorts[to]++;
        if (reach[to] !== 0 && this.isRecorded(from, to)) row.recorded[to]++;
      }
    }
    if (this.#rows.size >= MAX_CACHED_ROWS) this.#rows.clear();
    this.#rows.set(entry, row);
    return row;
  }

  /** @param {number} from */
  #reach(from) {
    const reach = new Uint8Array(this.data.peers.length);
    for (const { to, allPorts } of this.#endsOf(from).flatMap((end) => this.#outgoing[end])) {
      for (const group of this.data.ends[to].groups) {
        for (const peer of this.data.groups[group]) reach[peer] |= allPorts ? ALL_PORTS : SOME_PORTS;
      }
    }
    return reach;
  }
}
