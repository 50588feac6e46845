/** @import { Peer, RecordedPeer } from "./data.js" */

/**
 * A row or a column.
 * @typedef {object} Entry
 * @property {"namespace" | "workload" | "external"} type
 * @property {string} name
 * @property {string} title The name with its namespace.
 * @property {string} note A workload's kind, or a namespace's number of workloads.
 * @property {number[]} peers
 * @property {boolean} [isRecorded] Only the record has its peers, so they are not in the matrix.
 */

/** The rows or the columns, with their own search and their own expanded namespaces. */
export class Axis {
  /** @type {Entry[]} */
  entries = [];
  /** @type {Set<string>} */
  expanded = new Set();
  /** @type {Entry[]} */
  #external = [];
  /** @type {Map<string, Entry[]>} */
  #workloads = new Map();
  /** @type {string[]} */
  #words = [];

  /**
   * @param {Peer[]} peers
   * @param {[number, RecordedPeer][]} recorded Each has its position. Their groups open as namespaces do.
   */
  constructor(peers, recorded) {
    for (const [index, { group, name, note }] of recorded) {
      this.#add(group, { type: "workload", name, title: name, note, peers: [index], isRecorded: true });
    }
    for (const [index, peer] of peers.entries()) {
      const { name, namespace } = peer;
      if (namespace === null) {
        this.#external.push({ type: "external", name, title: name, note: "", peers: [index] });
        continue;
      }
      const title = `${namespace}/${name}`;
      this.#add(namespace, { type: "workload", name, title, note: peer.kind, peers: [index] });
    }
    this.#update();
  }

  get namespaces() {
    return [...this.#workloads.keys()];
  }

  /**
   * Keeps what has every word of the query, and expands the namespaces that match.
   * @param {string} query
   */
  search(query) {
    this.#words = query.toLowerCase().split(/\s+/).filter(Boolean);
    this.expandOnly(this.#words.length > 0 ? this.namespaces : []);
  }

  /** @param {string[]} namespaces */
  expandOnly(namespaces) {
    this.expanded = new Set(namespaces);
    this.#update();
  }

  /**
   * @param {Entry} entry
   * @param {boolean} expand
   */
  setExpanded(entry, expand) {
    if (entry.type !== "namespace") return;
    if (expand) this.expanded.add(entry.name);
    else this.expanded.delete(entry.name);
    this.#update();
  }

  /** @param {Entry} entry */
  isCollapsed(entry) {
    return entry.type === "namespace" && !this.expanded.has(entry.name);
  }

  /**
   * @param {string} namespace
   * @param {Entry} entry
   */
  #add(namespace, entry) {
    const siblings = this.#workloads.get(namespace) ?? [];
    siblings.push(entry);
    this.#workloads.set(namespace, siblings);
  }

  #update() {
    /** @param {Entry} entry */
    const matches = (entry) => {
      const text = `${entry.title} ${entry.note}`.toLowerCase();
      return this.#words.every((word) => text.includes(word));
    };
    this.entries = this.#external.filter(matches);
    for (const [name, all] of this.#workloads) {
      const found = all.filter(matches);
      if (found.length === 0) continue;
      const note = found.length < all.length ? `${found.length} of ${all.length}` : `${all.length}`;
      const title = found.length < all.length ? `${name} (${note})` : name;
      const peers = found.flatMap((entry) => entry.peers);
      this.entries.push({ type: "namespace", name, title, note, peers, isRecorded: found[0].isRecorded });
      for (const workload of this.expanded.has(name) ? found : []) this.entries.push(workload);
    }
  }
}
