// The table of VMs, which can be sorted and filtered, and shows one page of them at a time.
import { buttons } from "./actions.js";
import { cell, count, element, size, state, steadyOrder, update, vmLink } from "./dom.js";
import { shownState } from "./trouble.js";

const PAGE_SIZE = 50;
const SPARKLINE_SAMPLES = 45;
const collator = new Intl.Collator("en", { numeric: true });

// Each column's heading, and the value that it sorts by.
const COLUMNS = {
  Name: (vm) => vm.name,
  State: shownState,
  Host: (vm) => vm.host ?? "",
  Address: (vm) => vm.addresses[0] ?? "",
  Memory: (vm) => vm.current_mib,
  Stall: (vm) => vm.stall_percent,
  "Faults/s": (vm) => vm.faults_per_s,
};

// Adds the present fault rates of `vms` to `history`, and drops the VMs that are gone.
export function recordFaults(history, vms) {
  const rates = vms.map(({ name, faults_per_s }) => [name, [...(history.get(name) ?? []), faults_per_s].slice(-SPARKLINE_SAMPLES)]);
  history.clear();
  rates.forEach(([name, samples]) => history.set(name, samples));
}

function sparkline(samples, top) {
  const points = samples.map((rate, index) => [2 * (SPARKLINE_SAMPLES - samples.length + index), (19 - (18 * rate) / top).toFixed(1)]);
  return element("svg", { viewBox: "0 0 90 20", class: "sparkline", "aria-hidden": "true" }, element("polyline", { points: points.join(" ") }));
}

function row(vm, caller, line) {
  const figures = vm.isGone
    ? [cell("State", state("gone")), Object.keys(COLUMNS).slice(2).map((label) => cell(label))]
    : [
        cell("State", element("span", { title: vm.cause }, state(shownState(vm)))),
        cell("Host", element("span", { title: vm.host }, vm.host ?? "–")),
        cell("Address", element("span", { title: vm.addresses.join(", ") }, vm.addresses[0] ?? "–")),
        cell("Memory", size(vm.current_mib)),
        cell("Stall", `${vm.stall_percent.toFixed(1)}%`),
        cell("Faults/s", line(), Math.round(vm.faults_per_s).toLocaleString("en")),
      ];
  const name = element("th", { scope: "row" }, vmLink(vm.name));
  return element("tr", { "data-vm": vm.name }, name, figures, cell("", buttons(caller, vm, "start", "stop", "migrate")));
}

// Returns whether each word of `filter` is in one of the VM's names, its state or its addresses.
function matches(vm, filter) {
  const bricks = vm.holdings.map(({ brick }) => brick);
  const text = [vm.name, vm.project, vm.group, shownState(vm), vm.host, ...vm.addresses, ...bricks].join(" ").toLowerCase();
  return filter.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

export function vmsPage(session, container, initialFilter) {
  const filter = element("input", { id: "filter", type: "search", placeholder: "Filter by name, project, state, brick or address", "aria-label": "Filter", value: initialFilter });
  const [create, pager, head, body, key] = ["div", "div", "tr", "tbody", "p"].map((tag) => element(tag));
  container.append(element("div", { class: "tools" }, filter, pager, create), element("table", { id: "vms" }, element("thead", {}, head), body), key);
  pager.className = "pager";
  key.className = "faint";
  const arrange = steadyOrder(body);
  let [column, direction, page] = ["Name", 1, 0];

  function draw({ caller, vms }) {
    const compare = (a, b) => direction * (typeof a === "number" ? a - b : collator.compare(a, b));
    const found = vms.filter((vm) => matches(vm, filter.value)).sort((a, b) => compare(COLUMNS[column](a), COLUMNS[column](b)));
    page = Math.max(0, Math.min(page, Math.ceil(found.length / PAGE_SIZE) - 1));
    const [first, end] = [page * PAGE_SIZE, Math.min(found.length, (page + 1) * PAGE_SIZE)];
    const top = [...session.faults.values()].reduce((most, samples) => Math.max(most, ...samples), 1);
    const heading = (label) => {
      const order = label === column && (direction > 0 ? "ascending" : "descending");
      return element("th", { "aria-sort": order }, element("a", { href: "", "data-sort": label }, label));
    };
    const turn = (step, label, isPossible) => element("a", { href: "", "data-turn": step, "aria-disabled": String(!isPossible) }, label);
    update(head, Object.keys(COLUMNS).map(heading), element("td"));
    update(body, arrange(found.slice(first, end), vms).map((vm) => row(vm, caller, () => sparkline(session.faults.get(vm.name), top))));
    update(pager, turn(-1, "Previous", first > 0), element("span", {}, end > 0 ? `${first + 1}–${end} of ${count(found.length, "VM")}` : "No VMs"), turn(1, "Next", end < found.length));
    update(create, buttons(caller, {}, "create"));
    update(key, end > 0 && `All lines of faults have one scale, from 0 to ${Math.ceil(top).toLocaleString("en")} a second.`);
  }

  function redraw() {
    arrange.reset();
    if (session.rack) draw(session.rack);
  }
  filter.addEventListener("input", () => {
    page = 0;
    redraw();
  });
  // These are links, so that old data can still be sorted while the buttons are off.
  container.addEventListener("click", (event) => {
    const { sort, turn } = event.target.dataset;
    if (!sort && !turn) return;
    event.preventDefault();
    if (sort) [column, direction, page] = [sort, sort === column ? -direction : 1, 0];
    else page += Number(turn);
    redraw();
  });
  return draw;
}
