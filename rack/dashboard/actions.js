// What the buttons do. An action that disrupts something, or needs input, asks in a dialog that names its object.
import { Refusal } from "./api.js";
import { element } from "./dom.js";

const text = (name, label, attributes = {}) => element("label", {}, label, element("input", { name, autocomplete: "off", ...attributes }));
const number = (name, label, attributes = {}) => text(name, label, { type: "number", min: 1, ...attributes });
const check = (name, label) => element("label", { class: "check" }, element("input", { name, type: "checkbox" }), label);
const force = () => [check("force", "At once, as by a power cut, and not by its power button")];
const newVm = () => [text("name", "The new VM's name", { required: true }), check("protect", "Protect it against the loss of its host")];
const isLive = (vm) => ["running", "paused"].includes(vm.state);

// Each action has a `label`, and the `list` that its object is in. `can` says whether it applies to the
// object, `ask` returns its question, `fields` its inputs, and `request` its method, route and body.
const ACTIONS = {
  create: {
    label: "Create a VM",
    ask: () => "Create a VM",
    fields: () => [
      text("name", "Name", { required: true }),
      text("image", "Disk image, in the images folder", { placeholder: "shared/debian.qcow2" }),
      number("disk_mib", "Size of its own disk, in MiB"),
      text("kernel", "Kernel, if firmware is not to boot the disk"),
      text("initrd", "Initial RAM disk"),
      text("cmdline", "Kernel command line"),
      number("guaranteed_mib", "Memory, in MiB", { required: true, value: 1024 }),
      number("vcpus", "vCPUs", { placeholder: 1 }),
      number("replicas", "Replicas", { placeholder: 2 }),
      element("label", {}, "User data for cloud-init", element("textarea", { name: "user_data", rows: 3 })),
      check("protect", "Protect it against the loss of its host"),
    ],
    request: (_, { image, disk_mib, ...spec }) => {
      const disks = image || disk_mib ? [{ path: image, private: true, size_mib: disk_mib }] : [];
      return ["POST", "vms", { ...spec, disks }];
    },
    isDone: (vm) => vm.state === "running",
  },
  start: { label: "Start", list: "vms", can: (vm) => ["stopped", "failed"].includes(vm.state) },
  stop: {
    label: "Stop",
    list: "vms",
    can: (vm) => !["stopped", "failed", "stopping"].includes(vm.state),
    ask: (name) => `Stop ${name}?`,
    fields: force,
  },
  reboot: { label: "Reboot", list: "vms", can: isLive, ask: (name) => `Reboot ${name}?`, fields: force },
  pause: { label: "Pause", list: "vms", can: (vm) => vm.state === "running", ask: (name) => `Pause ${name}? Its guest will not answer until it is resumed.` },
  resume: { label: "Resume", list: "vms", can: (vm) => vm.state === "paused" },
  migrate: {
    label: "Migrate",
    list: "vms",
    can: isLive,
    ask: (name, vm) => `Migrate ${name} from ${vm.host}?`,
    fields: (vm, { bricks }) => {
      const hosts = bricks.filter(({ name, kind, state }) => kind === "compute" && state === "up" && name !== vm.host);
      const options = hosts.map(({ name }) => element("option", {}, name));
      return [element("label", {}, "To", element("select", { name: "to" }, element("option", { value: "" }, "the best host"), options))];
    },
  },
  resize: {
    label: "Resize",
    list: "vms",
    ask: (name) => `Resize ${name}? An empty field keeps its value.`,
    fields: (vm) => [
      isLive(vm) ? number("target_mib", "Memory to hold it at, in MiB", { placeholder: vm.current_mib }) : number("guaranteed_mib", "Memory, in MiB", { placeholder: vm.guaranteed_mib }),
      vm.target_mib && check("automatic", "Let its memory follow demand again"),
      number("max_mib", "Greatest memory, in MiB", { placeholder: vm.max_mib ?? vm.guaranteed_mib }),
      number("vcpus", "vCPUs, while it is stopped", { placeholder: vm.vcpus, disabled: isLive(vm) }),
      number("cache_mib", "Guaranteed cache, in MiB", { placeholder: vm.cache_mib }),
      number("replicas", "Replicas", { placeholder: vm.replicas }),
    ],
    request: (name, change) => ["PATCH", `vms/${name}`, change],
  },
  checkpoint: {
    label: "Checkpoint",
    list: "vms",
    can: isLive,
    ask: (name) => `Take a checkpoint of ${name}?`,
    fields: () => [text("name", "Its name, or none for a numbered one")],
    isDone: (checkpoint) => checkpoint.state !== "taking",
    creates: "checkpoints",
  },
  delete: {
    label: "Delete",
    list: "vms",
    ask: (name) => `Delete ${name}, with its own disks? This cannot be undone.`,
    request: (name) => ["DELETE", `vms/${name}`],
  },
  clone: {
    label: "Clone",
    list: "checkpoints",
    can: ({ state }) => ["ready", "degraded"].includes(state),
    ask: (name) => `Start a clone of ${name}?`,
    fields: newVm,
    isDone: (vm) => vm.state === "running",
  },
  "delete-checkpoint": {
    label: "Delete",
    list: "checkpoints",
    ask: (name) => `Delete the checkpoint ${name}? Its clones run on.`,
    request: (name) => ["DELETE", `checkpoints/${name}`],
  },
  scale: {
    label: "Scale",
    list: "groups",
    ask: (name) => `Change the bounds of ${name}?`,
    fields: ({ min, max }) => [number("min", "Least members", { value: min }), number("max", "Most members", { value: max })],
    request: (name, change) => ["PATCH", `groups/${name}`, change],
  },
  "delete-group": {
    label: "Delete",
    list: "groups",
    ask: (name) => `Delete the group ${name}, and all of its members at once?`,
    request: (name) => ["DELETE", `groups/${name}`],
  },
  drain: { label: "Drain", list: "bricks", can: ({ state }) => state === "up", ask: (name) => `Move everything off ${name}?` },
  activate: { label: "Activate", list: "bricks", can: ({ state, heard }) => ["draining", "drained"].includes(state) || (state === "dead" && heard) },
  "declare-dead": {
    label: "Declare dead",
    list: "bricks",
    can: ({ state }) => state === "silent",
    ask: (name) => `Is ${name} certainly off? If it is not, its VMs can run twice and corrupt their disks.`,
  },
};

// Returns the buttons for `object` that the caller's role allows. One that does not apply keeps its place.
export function buttons({ role }, object, ...actions) {
  const allowed = actions.filter((action) => role === "admin" || (role === "operator" && ACTIONS[action].list !== "bricks"));
  const button = (action) => {
    const { label, can = () => true } = ACTIONS[action];
    const attributes = { "data-action": action, "data-name": object.name, disabled: object.isGone || !can(object) };
    return element("button", { ...attributes, "aria-label": object.name && `${label} ${object.name}` }, label);
  };
  return element("div", { class: "buttons" }, allowed.map(button));
}

// Returns the values of the fields that have been filled in.
function values(form) {
  const value = (field) => (field.type === "checkbox" ? field.checked : field.type === "number" ? field.valueAsNumber : field.value.trim());
  return Object.fromEntries([...form.querySelectorAll("[name]")].filter(value).map((field) => [field.name, value(field)]));
}

// Sends the request of an action. If that creates something, waits for it, because it may yet fail and vanish.
async function send({ api }, action, name, fields, isWatched) {
  const { list, request = () => ["POST", `${list}/${name}/${action}`, fields], isDone, creates = "vms" } = ACTIONS[action];
  const [method, route, body] = request(name, fields);
  let reply = await api.call(method, `v1/${route}`, body);
  while (isDone && !isDone(reply) && isWatched()) {
    await new Promise((resolve) => setTimeout(resolve, 300));
    reply = await api.get(`${creates}/${reply.name}`);
  }
}

export function act(session, action, name) {
  const { label, list, ask, fields = () => [] } = ACTIONS[action];
  const object = session.rack[list]?.find((item) => item.name === name);
  if ((list && !object) || session.root.querySelector("dialog")) return;
  const [cancel, confirm] = [element("button", { type: "button" }, "Cancel"), element("button", { class: "confirm" }, label)];
  const error = element("p", { class: "bad", role: "alert" });
  const title = element("h2", {}, ask?.(name, object) ?? `${label} ${name}`);
  const form = element("form", {}, title, fields(object, session.rack), element("div", { class: "buttons" }, cancel, confirm), error);
  const dialog = element("dialog", {}, form);
  const run = async () => {
    confirm.disabled = confirm.classList.toggle("used", true);
    error.textContent = "";
    try {
      await send(session, action, name, values(form), () => dialog.open);
      session.notify(`${label}${name ? ` ${name}` : ""}: accepted.`);
      dialog.remove();
    } catch (failure) {
      const isRefused = failure instanceof Refusal;
      error.textContent = isRefused ? `That has failed: ${failure.message}.` : "The controller has not answered, so this may or may not have been done.";
      confirm.disabled = confirm.classList.toggle("used", !isRefused);
      if (!dialog.isConnected) session.notify(error.textContent);
      else if (!dialog.open) dialog.showModal();
    }
  };
  // The second click of the double click that has opened the dialog may land on one of its buttons.
  dialog.addEventListener("click", (event) => event.detail > 1 && event.target.matches("button, [type=checkbox], .check") && event.preventDefault());
  cancel.addEventListener("click", ({ detail }) => detail < 2 && dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!confirm.disabled) run();
  });
  session.root.append(dialog);
  if (ask) dialog.showModal();
  else run();
}
