// What src/html/data.rs writes. Every verdict is made there.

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
