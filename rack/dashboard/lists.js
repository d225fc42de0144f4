// The pages of checkpoints, groups and events.
import { buttons } from "./actions.js";
import { cell, element, size, state, steadyOrder, time, update } from "./dom.js";

// Returns a page with a table of the rack's `list`. `columns` has a function for each heading.
function tablePage(list, columns, actions, advice) {
  return (_, container) => {
    const [body, note] = [element("tbody"), element("p", { class: "faint" })];
    const head = element("tr", {}, ["Name", ...Object.keys(columns)].map((label) => element("th", {}, label)), element("td"));
    container.append(element("table", { id: list }, element("thead", {}, head), body), note);
    const arrange = steadyOrder(body);
    return (rack) => {
      const cells = (item) => Object.entries(columns).map(([label, show]) => cell(label, item.isGone ? "–" : show(item)));
      const row = (item) => element("tr", {}, element("th", { scope: "row" }, item.name), cells(item), cell("", buttons(rack.caller, item, ...actions)));
      update(body, arrange(rack[list]).map(row));
      update(note, rack[list].length === 0 && advice);
    };
  };
}

export const checkpointsPage = tablePage(
  "checkpoints",
  {
    State: (checkpoint) => state(checkpoint.state),
    Of: ({ vm }) => vm,
    Taken: (checkpoint) => time(checkpoint.time),
    Memory: ({ memory_mib }) => size(memory_mib),
    Bricks: ({ holdings }) => holdings.map(({ brick }) => brick).join(", "),
  },
  ["clone", "delete-checkpoint"],
  "There are none. A VM's page takes one.",
);

export const groupsPage = tablePage(
  "groups",
  {
    Address: ({ address, port }) => `${address}:${port}`,
    Members: ({ name, members, size }) => {
      const healthy = members.filter((member) => member.state === "healthy").length;
      return element("a", { href: `#vms?${name}` }, `${healthy} healthy of ${size}`);
    },
    Bounds: ({ min, max }) => `${min} to ${max}`,
    Connections: ({ open_connections }) => open_connections,
    Checkpoint: ({ checkpoint }) => checkpoint,
  },
  ["scale", "delete-group"],
  "There are none. The command “brickvm rack group create” makes one.",
);

// Returns a function that shows the events of `query` in `list`, newest first. The status line reports failures.
export function eventList(api, list, query) {
  const item = (event) => element("li", {}, time(event.time), `${event.subject} ${event.text}`);
  return () => api.get(`events?${query}`).then((events) => update(list, events.reverse().map(item)), () => {});
}

export function eventsPage({ api }, container) {
  return eventList(api, container.appendChild(element("ol", { id: "events" })), "limit=200");
}
