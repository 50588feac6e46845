/** @import { Data } from "./data.js" */
import { Axis } from "./axis.js";
import { describe } from "./details.js";
import { count, element, find } from "./dom.js";
import { Grid } from "./grid.js";
import { Matrix } from "./matrix.js";

/** @param {Data} data */
function start(data) {
  const matrix = new Matrix(data);
  const rows = new Axis(data.peers);
  const columns = new Axis(data.peers);
  const details = find("#details", HTMLElement);
  const grid = new Grid(matrix, rows, columns, (from, to) => {
    details.replaceChildren(...describe(matrix, from, to));
    details.scrollTop = 0;
  });

  /** @param {string[]} namespaces */
  const expandOnly = (namespaces) => {
    rows.expandOnly(namespaces);
    columns.expandOnly(namespaces);
    grid.reset();
  };
  find("#expand", HTMLElement).addEventListener("click", () => expandOnly(rows.namespaces));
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

  showTotals(data, rows.namespaces.length);
  showWarnings(data.warnings);
  expandOnly(rows.namespaces.filter((name, _, all) => all.length === 1 || name === data.namespace));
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

/** @param {string[]} warnings */
function showWarnings(warnings) {
  find("#warnings", HTMLElement).hidden = warnings.length === 0;
  find("#warnings summary", HTMLElement).textContent = `${count(warnings.length, "warning")} about the input`;
  find("#warnings ul", HTMLElement).append(...warnings.map((warning) => element("li", "", warning)));
}

start(JSON.parse(find("#data", HTMLElement).textContent));
