// The bricks, by tray.
import { buttons } from "./actions.js";
import { count, element, size, state, steadyOrder, update } from "./dom.js";

function card(brick, caller) {
  const actions = buttons(caller, brick, "drain", "activate", "declare-dead");
  const title = (shown) => element("div", { class: "title" }, element("strong", {}, brick.name), state(shown));
  if (brick.isGone) return element("div", { class: "brick" }, title("gone"));
  const isCompute = brick.kind === "compute";
  return element(
    "div",
    { class: "brick", "data-brick": brick.name },
    title(brick.state),
    element("p", { class: "faint" }, `${brick.kind}, rack ${brick.rack}, tray ${brick.tray}, version ${brick.version ?? "unknown"}`),
    element("meter", { value: brick.used_mib, max: brick.capacity_mib, "aria-label": "Memory in use" }),
    element("p", {}, `${size(brick.used_mib)} of ${size(brick.capacity_mib)} ${isCompute ? "in caches" : "lent"}`),
    element(
      "p",
      {},
      element("a", { href: `#vms?${brick.name}` }, count(brick.vms, "VM")),
      isCompute && `, ${brick.used_vcpus} of ${count(brick.vcpus, "vCPU")}, ${Math.round(100 * brick.load)}% load`,
    ),
    actions,
  );
}

export function bricksPage(_, container) {
  container.id = "bricks";
  const arrange = steadyOrder(container);
  const place = ({ kind, rack, tray, name }) => [kind, rack, tray, name].join(" ");
  return ({ caller, bricks }) => {
    const sorted = bricks.toSorted((a, b) => place(a).localeCompare(place(b), "en", { numeric: true }));
    update(container, arrange(sorted).map((brick) => card(brick, caller)));
  };
}
