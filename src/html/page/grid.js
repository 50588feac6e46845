/** @import { Axis, Entry } from "./axis.js" */
import { element, find } from "./dom.js";

const CELL = 32;
const HEADING_WIDTH = 210;
const HEADING_HEIGHT = 150;
/** The position of the headings, which the selection can move to like any cell. */
const HEADING = -1;

/** Draws the cells that are in view, over an empty element that gives the scroll bars their range. */
export class Grid {
  #viewport = find("#viewport", HTMLElement);
  #extent = find("#extent", HTMLElement);
  #table = element("div", "grid");
  #row = HEADING;
  #column = HEADING;

  /**
   * @param {(from: Entry, to: Entry) => [mark: Node, verdict: string]} summarize
   * @param {Axis} rows
   * @param {Axis} columns
   * @param {(from: Entry | undefined, to: Entry | undefined) => void} onSelect
   */
  constructor(summarize, rows, columns, onSelect) {
    this.summarize = summarize;
    this.rows = rows;
    this.columns = columns;
    this.onSelect = onSelect;
    const table = this.#table;
    table.role = "grid";
    table.ariaLabel = "Connections, from each row to each column";
    table.tabIndex = 0;
    table.style.setProperty("--cell", `${CELL}px`);
    table.style.setProperty("--heading-width", `${HEADING_WIDTH}px`);
    table.style.setProperty("--heading-height", `${HEADING_HEIGHT}px`);
    table.addEventListener("keydown", (event) => this.#onKey(event));
    table.addEventListener("click", (event) => this.#onClick(event));
    this.#extent.append(table);
    this.#viewport.addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(this.#viewport);
  }

  /** Starts again from the corner, after the rows or the columns have changed. */
  reset() {
    this.#viewport.scrollTo(0, 0);
    this.#select(HEADING, HEADING);
  }

  focus() {
    this.#table.focus();
    this.#select(Math.max(this.#row, 0), Math.max(this.#column, 0));
  }

  /** How many rows and columns fit whole. */
  get #page() {
    return {
      rows: Math.max(1, Math.floor((this.#viewport.clientHeight - HEADING_HEIGHT) / CELL)),
      columns: Math.max(1, Math.floor((this.#viewport.clientWidth - HEADING_WIDTH) / CELL)),
    };
  }

  /** @param {MouseEvent} event */
  #onClick({ target, detail: clicks }) {
    const cell = target instanceof Element ? target.closest(".cell") : null;
    if (!cell) return;
    const row = Number(cell.parentElement?.ariaRowIndex) - 2;
    const column = Number(cell.ariaColIndex) - 2;
    this.#select(row, column);
    if (row === HEADING || column === HEADING || clicks === 2) this.#toggle();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.altKey || event.metaKey) return;
    const row = this.#row;
    const column = this.#column;
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowUp: () => this.#select(row - 1, column),
      ArrowDown: () => this.#select(row + 1, column),
      ArrowLeft: () => this.#select(row, column - 1),
      ArrowRight: () => this.#select(row, column + 1),
      PageUp: () => this.#select(row - this.#page.rows, column),
      PageDown: () => this.#select(row + this.#page.rows, column),
      Home: () => this.#select(event.ctrlKey ? HEADING : row, HEADING),
      End: () => this.#select(event.ctrlKey ? Infinity : row, Infinity),
      Enter: () => this.#toggle(),
      " ": () => this.#toggle(),
    };
    const action = actions[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** Expands the selection's namespaces or, if none is collapsed, collapses them. */
  #toggle() {
    const from = this.rows.entries[this.#row];
    const to = this.columns.entries[this.#column];
    const expand = Boolean((from && this.rows.isCollapsed(from)) || (to && this.columns.isCollapsed(to)));
    if (from) this.rows.setExpanded(from, expand);
    if (to) this.columns.setExpanded(to, expand);
    this.#select(this.#row, this.#column);
  }

  /**
   * @param {number} row
   * @param {number} column
   */
  #select(row, column) {
    this.#row = Math.max(HEADING, Math.min(row, this.rows.entries.length - 1));
    this.#column = Math.max(HEADING, Math.min(column, this.columns.entries.length - 1));
    this.#resize();
    /** @type {(offset: number, index: number, visible: number) => number} */
    const reveal = (offset, index, visible) =>
      index === HEADING ? offset : Math.min(index * CELL, Math.max(offset, (index + 1 - visible) * CELL));
    const { scrollLeft, scrollTop } = this.#viewport;
    const page = this.#page;
    this.#viewport.scrollTo(
      reveal(scrollLeft, this.#column, page.columns),
      reveal(scrollTop, this.#row, page.rows),
    );
    this.#draw();
    this.onSelect(this.rows.entries[this.#row], this.columns.entries[this.#column]);
  }

  /** The view moves by whole cells, so the range has one spare cell to bring the last one in. */
  #resize() {
    this.#extent.style.width = `${HEADING_WIDTH + (this.columns.entries.length + 1) * CELL}px`;
    this.#extent.style.height = `${HEADING_HEIGHT + (this.rows.entries.length + 1) * CELL}px`;
    this.#table.style.width = `${this.#viewport.clientWidth}px`;
    this.#table.style.height = `${this.#viewport.clientHeight}px`;
  }

  #draw() {
    this.#resize();
    /** @type {(axis: Axis, offset: number, visible: number) => number[]} */
    const inView = ({ entries }, offset, visible) => {
      const first = Math.max(0, Math.round(offset / CELL));
      const length = Math.min(visible + 1, entries.length - first);
      return [HEADING, ...Array.from({ length }, (_, index) => first + index)];
    };
    const page = this.#page;
    const columns = inView(this.columns, this.#viewport.scrollLeft, page.columns);
    const lines = inView(this.rows, this.#viewport.scrollTop, page.rows).map((row) => {
      const line = element("div", "row", ...columns.map((column) => this.#cell(row, column)));
      line.role = "row";
      line.ariaRowIndex = `${row + 2}`;
      return line;
    });
    if (this.rows.entries.length === 0 || this.columns.entries.length === 0) {
      lines.splice(0, Infinity, element("p", "no-match", "Nothing matches the search."));
    }
    this.#table.ariaRowCount = `${this.rows.entries.length + 1}`;
    this.#table.ariaColCount = `${this.columns.entries.length + 1}`;
    this.#table.replaceChildren(...lines);
    this.#table.setAttribute("aria-activedescendant", `cell_${this.#row}_${this.#column}`);
  }

  /**
   * @param {number} row
   * @param {number} column
   */
  #cell(row, column) {
    const from = this.rows.entries[row];
    const to = this.columns.entries[column];
    const cell = this.#content(from, to);
    cell.id = `cell_${row}_${column}`;
    cell.ariaColIndex = `${column + 2}`;
    cell.ariaSelected = `${row === this.#row && column === this.#column}`;
    const inLine = (from && row === this.#row) || (to && column === this.#column);
    cell.classList.toggle("crosshair", Boolean(inLine));
    return cell;
  }

  /**
   * @param {Entry | undefined} from
   * @param {Entry | undefined} to
   */
  #content(from, to) {
    if (from && to) {
      const [symbol, words] = this.summarize(from, to);
      const cell = element("div", "cell", symbol);
      cell.role = "gridcell";
      cell.title = `${from.title} to ${to.title}: ${words}`;
      cell.ariaLabel = cell.title;
      /** @type {(axis: Axis, entry: Entry) => boolean} */
      const isExpanded = (axis, entry) => entry.type === "namespace" && !axis.isCollapsed(entry);
      cell.classList.toggle("band", isExpanded(this.rows, from) || isExpanded(this.columns, to));
      return cell;
    }
    if (from) return heading(this.rows, from, "rowheader");
    if (to) return heading(this.columns, to, "columnheader");
    const corner = element("div", "cell corner", element("span", "", "To →"), element("span", "", "From ↓"));
    corner.role = "columnheader";
    return corner;
  }
}

/**
 * @param {Axis} axis
 * @param {Entry} entry
 * @param {"rowheader" | "columnheader"} role
 */
function heading(axis, entry, role) {
  const cell = element("div", `cell heading ${entry.type}`, element("span", "name", entry.name));
  cell.role = role;
  cell.title = entry.title;
  cell.classList.toggle("recorded", entry.isRecorded === true);
  if (role === "columnheader") cell.classList.add("vertical");
  else cell.append(element("span", "muted", entry.note));
  if (entry.type === "namespace") {
    cell.ariaExpanded = `${!axis.isCollapsed(entry)}`;
    cell.classList.toggle("band", !axis.isCollapsed(entry));
  }
  return cell;
}
