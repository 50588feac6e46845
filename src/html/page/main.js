/** @import { Entry } from "./axis.js" */
/** @import { Data } from "./data.js" */
import { Axis } from "./axis.js";
import { describe } from "./details.js";
import { count, duration, element, find } from "./dom.js";
import { Grid } from "./grid.js";
import { mark, usageMark, usageVerdict, verdict } from "./marks.js";
import { Matrix } from "./matrix.js";
import { Usage } from "./usage.js";
import { describeUsage } from "./usage_details.js";

/** @param {Data} data */
function start(data) {
  const matrix = new Matrix(data);
  const usage = data.usage && new Usage(matrix, data.usage);
  const rows = new Axis(data.peers, usage?.recordedPeers("egress") ?? []);
  const columns = new Axis(data.peers, usage?.recordedPeers("ingress") ?? []);
  /** @type {(from: Entry, to: Entry) => [Node, string]} */
  const summarize = (from, to) => {
    if (usage) {
      const totals = usage.totals(from, to);
      return [usageMark(totals), usageVerdict(totals)];
    }
    const totals = matrix.totals(from, to);
    return [mark(totals), verdict(totals)];
  };
  const details = find("#details", HTMLElement);
  const grid = new Grid(summarize, rows, columns, (from, to) => {
    details.replaceChildren(...(usage ? describeUsage(usage, from, to) : describe(matrix, from, to)));
    details.scrollTop = 0;
  });

  /** @param {string[]} namespaces */
  const expandOnly = (namespaces) => {
    rows.expandOnly(namespaces);
    columns.expandOnly(namespaces);
    grid.reset();
  };
  find("#expand", HTMLElement).addEventListener("click", () =>
    expandOnly([...rows.namespaces, ...columns.namespaces]),
  );
  find("#collapse", HTMLElement).addEventListener("click", () => expandOnly([]));

  const firstSearch = find("#from", HTMLInputElement);
  connectSearch(firstSearch, rows, grid);
  connectSearch(find("#to", HTMLInputElement), columns, grid);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    firstSearch.focus();
    firstSearch.select();
  });

  const namespaces = [...new Set(data.peers.flatMap(({ namespace }) => namespace ?? []))];
  showTotals(data, namespaces.length);
  if (usage) showUsage(usage);
  showWarnings(data.warnings);
  expandOnly(namespaces.filter((name, _, all) => all.length === 1 || name === data.namespace));
}

/**
 * @param {HTMLInputElement} input
 * @param {Axis} axis
 * @param {Grid} grid
 */
function connectSearch(input, axis, grid) {
  input.addEventListener("input", () => {
    axis.search(input.value);
    grid.reset();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter") grid.focus();
  });
}

/**
 * @param {Data} data
 * @param {number} namespaces
 */
function showTotals({ peers, policies, namespace }, namespaces) {
  const workloads = peers.filter((peer) => peer.namespace !== null);
  const totals = [
    count(namespaces, "namespace"),
    count(workloads.length, "workload"),
    count(policies, "policy", "policies"),
  ];
  if (namespace !== null) totals.push(`only what starts or ends in ${namespace}`);
  find("#totals", HTMLElement).textContent = totals.join(" · ");
}

/** @param {Usage} usage */
function showUsage(usage) {
  document.title = "Allowed and used · fairlead";
  find("h1", HTMLElement).textContent = "What is allowed, and what is used";
  find("#legend", HTMLElement).hidden = true;
  find("#usage-legend", HTMLElement).hidden = false;
  const lengths = usage.spansOf([...usage.data.coverage.keys()]).map(([, { seconds }]) => seconds);
  const range = new Set([Math.min(...lengths), Math.max(...lengths)].map(duration));
  const recorded =
    lengths.length === 0
      ? "no namespace is fully recorded, so nothing is marked as never used"
      : `${count(lengths.length, "namespace")} recorded for ${[...range].join(" to ")}`;
  const flows = ` · ${count(usage.data.flows.length, "flow")} · `;
  find("#totals", HTMLElement).append(flows, element("strong", "", recorded));
}

/** @param {string[]} warnings */
function showWarnings(warnings) {
  find("#warnings", HTMLElement).hidden = warnings.length === 0;
  find("#warnings summary", HTMLElement).textContent = `${count(warnings.length, "warning")} about the input`;
  find("#warnings ul", HTMLElement).append(...warnings.map((warning) => element("li", "", warning)));
}

start(JSON.parse(find("#data", HTMLElement).textContent));
