// One VM's page: its figures, its console, where its memory is, its history and its events.
import { buttons } from "./actions.js";
import { attachConsole } from "./console.js";
import { count, element, size, state, update } from "./dom.js";
import { eventList } from "./lists.js";
import { shownState } from "./trouble.js";

const ACTIONS = ["start", "stop", "reboot", "pause", "resume", "migrate", "resize", "checkpoint", "delete"];

// The controller draws the charts from numbers alone, so they are the one thing that is parsed as markup.
const rules = { createHTML: (markup) => markup };
const chartPolicy = globalThis.trustedTypes?.createPolicy("chart", rules) ?? rules;

async function drawChart(api, name, figure) {
  const markup = await api.get(`vms/${name}/chart?of=${figure.dataset.of}&width=${figure.clientWidth}`).catch(() => null);
  if (markup) figure.replaceChildren(new DOMParser().parseFromString(chartPolicy.createHTML(markup), "image/svg+xml").documentElement);
}

function facts(vm) {
  const protection = vm.checkpoint_age_ms === null ? "no checkpoint yet" : `a checkpoint from ${Math.round(vm.checkpoint_age_ms)} ms ago`;
  return Object.entries({
    Project: vm.project,
    Host: [vm.host ?? "–", vm.destination && ` → ${vm.destination}`],
    Addresses: vm.addresses.join(", ") || "–",
    vCPUs: `${vm.vcpus}, with ${vm.busy_cores.toFixed(2)} cores busy`,
    Memory: `${size(vm.current_mib)} of ${size(vm.max_mib ?? vm.guaranteed_mib)}`,
    Cache: `${size(vm.current_cache_mib)}, for a working set of ${size(vm.working_set_mib)}`,
    Faults: `${Math.round(vm.faults_per_s).toLocaleString("en")} a second, of ${Math.round(vm.fault_us)} µs`,
    Protection: vm.protect ? protection : "none",
    Recoveries: `${count(vm.restarts, "restart")}, ${count(vm.take_overs, "take-over")}`,
    Version: vm.vmm_version ?? "–",
  }).map(([label, value]) => [element("dt", {}, label), element("dd", {}, value)]);
}

function holdings(vm, bricks) {
  const most = Math.max(...vm.holdings.map(({ segments, building }) => segments + building));
  const line = ({ brick, segments, building, unreachable }) => {
    const tray = bricks.find(({ name }) => name === brick)?.tray;
    const words = [`${brick}, in tray ${tray}: ${count(segments, "segment")}`, building > 0 && `, ${building} being copied`];
    return element("li", {}, words, unreachable && [", ", state("unreachable")], element("meter", { value: segments, max: most, "aria-hidden": "true" }));
  };
  return vm.holdings.length > 0 ? vm.holdings.map(line) : element("li", { class: "faint" }, "It has none now.");
}

export function vmPage(session, container, name) {
  const [title, actions, terminal] = [element("h2", { id: "vm-title" }), element("div"), element("div")];
  const [cause, list] = [element("p", { id: "cause" }), element("dl")];
  const [places, events] = [element("ul", { id: "holdings" }), element("ol", { id: "events" })];
  const charts = ["stall", "memory"].map((of) => element("figure", { "data-of": of }));
  const section = (heading, ...children) => element("section", {}, element("h3", {}, heading), children);
  const legend = [element("span", { class: "first" }, "Working set"), " and ", element("span", { class: "second" }, "cache"), ", in MiB"];
  const details = element(
    "div",
    { id: "vm" },
    section("Console", terminal),
    element("div", {}, section("Now", list), section("Its memory", places)),
    section("Stall time, in percent", charts[0]),
    section(legend, charts[1]),
    section("Events", events),
  );
  container.append(title, actions, cause, details);
  const allowTyping = attachConsole(session, terminal, name);
  const drawEvents = eventList(session.api, events, `subject=${name}&limit=50`);

  return ({ caller, vms, bricks }) => {
    const vm = vms.find((vm) => vm.name === name) ?? { name, isGone: true };
    update(title, name, " ", state(vm.isGone ? "gone" : shownState(vm)));
    update(actions, buttons(caller, vm, ...ACTIONS));
    update(cause, vm.isGone ? "There is no VM of this name." : vm.cause);
    allowTyping(caller.role !== "viewer");
    details.hidden = vm.isGone;
    if (vm.isGone) return;
    update(list, facts(vm));
    update(places, holdings(vm, bricks));
    charts.forEach((figure) => drawChart(session.api, name, figure));
    drawEvents();
  };
}
