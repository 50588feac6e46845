// What data.rs and usage.rs in src/html write. Every verdict is made there.

export interface Data {
  /** The external peers, and then the workloads, sorted by namespace. */
  peers: Peer[];
  /** Sets of peers that are treated alike, as positions in `peers`. */
  groups: number[][];
  ends: End[];
  connections: Connection[];
  /** Between workloads, the rules are here, since each pair may have a combination of its own. */
  matches: Match[];
  /** Policies, and rules of policies. */
  sources: Source[];
  policies: number;
  /** If set, only what starts or ends in this namespace was evaluated. */
  namespace: string | null;
  warnings: string[];
  /** Set by `flows`, and not by `matrix`. */
  usage: UsageData | null;
}

export type Peer = Workload | External;

export interface Workload {
  namespace: string;
  name: string;
  kind: string;
  hasReplicas: boolean;
  /** The policies that isolate it, as positions in `sources`. */
  isolatedBy: number[];
}

/** Stands for all IP addresses that no pod has, or for all pods that the input lacks. */
export interface External {
  namespace: null;
  name: string;
  description: string;
}

export type Direction = "ingress" | "egress";

/** Each peer of one end reaches each peer of the other. */
export interface Connection extends Match {
  ports: string;
  allPorts: boolean;
  /** It allows nothing: a Deny excepts these peers from a wider connection. */
  isException: boolean;
}

/** The rules, as positions in `sources`, allow the connections between two positions in `ends`. */
export interface Match {
  from: number;
  to: number;
  rules: number[];
}

export interface End {
  groups: number[];
  /** Which of an external peer's addresses or pods are meant. */
  label: string | null;
}

export interface Source {
  name: string;
  direction: Direction;
  location: string;
}

export interface UsageData {
  /** The ends that only the record has. Their positions follow those of `peers`. */
  recordedPeers: RecordedPeer[];
  /** One for each of `peers`, and `null` for an external one. */
  coverage: (Coverage | null)[];
  /** For how long each namespace's allowed flows were recorded. */
  spans: [string, Span][];
  /** A pair that is not here has no flow. What it allows is unused if `coverage` has it, and else unknown. */
  pairs: Pair[];
  parts: Part[];
  flows: Flow[];
  /** Positions in `sources`. */
  rulesInUse: number[];
  texts: string[];
}

export interface RecordedPeer {
  group: string;
  name: string;
  note: string;
}

/**
 * Why the record may lack a workload's flows, as positions in `texts`. It has a pair's flows if either end has no
 * such reason, and neither is on the host's network.
 */
export interface Coverage extends Record<Direction, number[]> {
  hostNetwork: boolean;
}

export interface Span {
  seconds: number;
  text: string;
}

export type PortState = "used" | "unused" | "unknown";
export type State = PortState | "partly" | "denied";

export interface Pair {
  from: number;
  to: number;
  state: State;
  /** A flow was denied, or would have been. */
  attempts: boolean;
  flows: number[];
  parts: number[];
}

/** Those of a pair's allowed ports that are in one state. */
export interface Part {
  state: PortState;
  ports: string;
  /** Which of an external peer's addresses or pods are meant. */
  label: string | null;
  rules: number[];
}

/** The ends and the note are positions in `texts`, and the times are seconds since the Unix epoch. */
export interface Flow {
  from: number;
  to: number;
  port: string;
  verdict: "allowed" | "would-deny" | "denied";
  count: number;
  first: number;
  last: number;
  note?: number;
}
