/** @import { Totals } from "./matrix.js" */
/** @import { UsageTotals } from "./usage.js" */
import { count, element } from "./dom.js";

/** @param {Totals} totals */
export function verdict({ pairs, allowed, onAllPorts }) {
  if (pairs === 0) return "Does not apply";
  if (allowed === 0) return "Denied";
  if (pairs === 1) return onAllPorts > 0 ? "Allowed on all ports" : "Allowed on some ports";
  const unrestricted = onAllPorts > 0 ? `, ${onAllPorts.toLocaleString("en")} on all ports` : "";
  return `${allowed.toLocaleString("en")} of ${count(pairs, "pair")} allowed${unrestricted}`;
}

/** @param {Omit<Totals, "recorded">} totals */
export function mark({ pairs, allowed, onAllPorts }) {
  if (allowed === 0) return element("span", pairs === 0 ? "mark blank" : "mark denied");
  const shape = onAllPorts > 0 ? "mark all-ports" : "mark some-ports";
  if (allowed === pairs) return element("span", shape);
  return element("span", `${shape} partly`, short(allowed));
}

/** @param {UsageTotals} totals */
export function usageVerdict({ pairs, used, partly, unused, unknown, attempts }) {
  const allowed = used + partly + unused + unknown;
  if (pairs === null) {
    if (used === 0) return attempts > 0 ? "Denied attempts" : "No flow recorded";
    return attempts > 0 ? "Used, with denied attempts" : "Used";
  }
  if (allowed === 0) {
    if (attempts > 0) return "Denied, with attempts";
    return pairs === 0 ? "Does not apply" : "Denied";
  }
  /** @type {[number, string, string][]} */
  const states = [
    [used, "used", "Allowed and used"],
    [partly, "partly used", "Allowed and partly used"],
    [unused, "never used", "Allowed but never used"],
    [unknown, "unknown", "Allowed, use unknown"],
  ];
  const present = states.filter(([number]) => number > 0);
  if (pairs === 1) return present[0][2] + (attempts > 0 ? ", with denied attempts" : "");
  const shares = present.map(([number, word]) => `${number.toLocaleString("en")} ${word}`).join(", ");
  const denials = attempts > 0 ? `; ${attempts.toLocaleString("en")} with denied attempts` : "";
  return `${allowed.toLocaleString("en")} of ${count(pairs, "pair")} allowed: ${shares}${denials}`;
}

/** @param {UsageTotals} totals */
export function usageMark({ pairs, used, partly, unused, unknown, attempts }) {
  const badge = attempts > 0 ? " with-attempts" : "";
  if (partly > 0 || (used > 0 && unused > 0)) return element("span", `mark part-used${badge}`);
  if (used > 0) return element("span", `mark used${badge}`);
  // An empty ring says that the whole cell is unused.
  if (unused > 0) return element("span", `mark unused${badge}`, unknown > 0 ? short(unused) : "");
  if (unknown > 0) return element("span", `mark unknown${badge}`);
  if (attempts > 0) return element("span", "mark attempts");
  if (pairs === null) return element("span", "mark");
  return element("span", pairs === 0 ? "mark blank" : "mark denied");
}

/** @param {number} number */
function short(number) {
  return number.toLocaleString("en", { notation: "compact", maximumFractionDigits: 0 });
}
