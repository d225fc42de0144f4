// Says what is wrong with the rack, worst first, and sums up the rest.
import { count, element, size, vmLink } from "./dom.js";

// So many VMs are named in a line, and so many lines are shown.
const MAX_NAMES = 5;
const MAX_LINES = 50;

export const isStalled = (vm) => ["stalled", "lost"].includes(vm.memory);
// The state to show. A guest that waits for its memory does not run.
export const shownState = (vm) => (isStalled(vm) ? "stalled" : vm.state);

function names(vms) {
  const links = vms.slice(0, MAX_NAMES).map(({ name }, index) => [index > 0 && ", ", vmLink(name)]);
  return [links, vms.length > MAX_NAMES && ` and ${vms.length - MAX_NAMES} more`];
}

function brickTrouble(brick, vms) {
  const isLost = ["silent", "dead"].includes(brick.state);
  const holds = (vm) => vm.holdings.some((holding) => holding.brick === brick.name && (isLost || holding.unreachable));
  const affected = vms.filter((vm) => holds(vm) || (isLost && vm.host === brick.name));
  if (!isLost && affected.length === 0) return [];
  const stalled = affected.filter(isStalled);
  const others = affected.filter((vm) => !isStalled(vm));
  let condition = isLost ? `is ${brick.state}` : "cannot be reached by its VMs";
  if (brick.state === "dead" && brick.heard) condition = "was declared dead, but is back and can be activated";
  const words = [
    element("a", { href: "#bricks" }, brick.name),
    ` ${condition}.`,
    stalled.length > 0 && [" Stalled: ", names(stalled), "."],
    others.length > 0 && [brick.kind === "memory" ? " Short of a replica: " : " On it: ", names(others), "."],
  ];
  return [{ isBad: true, words, affected }];
}

function vmTrouble(vm, isExplained) {
  const line = (isBad, text) => ({ isBad, words: [vmLink(vm.name), ` ${text}`] });
  const isBad = isStalled(vm) || ["failed", "unreachable"].includes(vm.state);
  const isWaiting = vm.state === "pending" || (["running", "paused"].includes(vm.state) && vm.cause);
  return [
    !isExplained && (isBad || isWaiting) && line(isBad, `is ${shownState(vm)}${vm.cause ? `: ${vm.cause}` : "."}`),
    vm.failed_move && line(true, vm.failed_move),
  ].filter(Boolean);
}

export function trouble({ bricks, vms, checkpoints, groups }) {
  const ofBricks = bricks.flatMap((brick) => brickTrouble(brick, vms));
  const explained = new Set(ofBricks.flatMap(({ affected }) => affected));
  const lines = [
    ...ofBricks,
    ...vms.flatMap((vm) => vmTrouble(vm, explained.has(vm))),
    ...checkpoints
      .filter(({ state }) => ["degraded", "unavailable"].includes(state))
      .map(({ name, state, cause }) => ({ isBad: state === "unavailable", words: `The checkpoint ${name} is ${state}: ${cause}` })),
    ...groups.filter(({ cause }) => cause).map(({ name, cause }) => ({ isBad: false, words: `The group ${name}: ${cause}` })),
  ].sort((a, b) => b.isBad - a.isBad);
  if (lines.length === 0) return element("li", { class: "good" }, "Nothing needs attention.");
  return [
    lines.slice(0, MAX_LINES).map(({ isBad, words }) => element("li", { class: isBad ? "bad" : "busy" }, words)),
    lines.length > MAX_LINES && element("li", {}, `And ${lines.length - MAX_LINES} more.`),
  ];
}

export function summary({ bricks, vms }) {
  const running = vms.filter((vm) => ["running", "migrating"].includes(shownState(vm))).length;
  const stalled = vms.filter(isStalled).length;
  const memory = bricks.filter(({ kind }) => kind === "memory");
  const total = (states, field) => memory.reduce((sum, brick) => sum + (states.includes(brick.state) ? brick[field] : 0), 0);
  const [used, capacity] = ["used_mib", "capacity_mib"].map((field) => total(["up", "draining"], field));
  const lost = total(["silent", "dead"], "capacity_mib");
  return [
    `${running.toLocaleString("en")} of ${count(vms.length, "VM")} running`,
    stalled > 0 && `, ${stalled} stalled`,
    `; ${size(used)} of ${size(capacity)} lent`,
    lost > 0 && `, ${size(lost)} out of reach`,
  ].filter(Boolean).join("");
}
