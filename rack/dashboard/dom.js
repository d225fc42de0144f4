// Builds and updates elements. Text always stays text, because nothing here parses markup.

const SVG_TAGS = ["svg", "polyline"];

// Returns an element. An attribute or a child that is `false` or missing is left out.
export function element(tag, attributes = {}, ...children) {
  const namespace = `http://www.w3.org/${SVG_TAGS.includes(tag) ? "2000/svg" : "1999/xhtml"}`;
  const node = document.createElementNS(namespace, tag);
  const isPresent = (value) => value !== false && value !== null && value !== undefined;
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter(isPresent));
  return node;
}

// Makes the children of `parent` equal to `children`. Nodes are changed in place, so that a click,
// the focus and a selection survive.
export function update(parent, ...children) {
  const fresh = [...element("div", {}, children).childNodes];
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text) old.data = node.data;
    else {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      update(old, ...node.childNodes);
    }
  });
}

// Returns a function that passes a list of named items through, except while the pointer or the
// keyboard is in `container`. Then the items keep their places, one that is gone becomes
// `{ name, isGone }`, and new ones wait. Its `reset` is for a change that the user has asked for.
export function steadyOrder(container) {
  let names = null;
  const arrange = (wanted, all = wanted) => {
    const isHeld = names?.length && container.matches(":hover, :has(:focus-visible)");
    if (!isHeld) names = wanted.map(({ name }) => name);
    const byName = new Map(all.map((item) => [item.name, item]));
    return names.map((name) => byName.get(name) ?? { name, isGone: true });
  };
  return Object.assign(arrange, { reset: () => (names = null) });
}

export const size = (mib) => (mib < 1024 ? `${mib} MiB` : `${+(mib / 1024).toFixed(1)} GiB`);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const state = (name) => element("span", { class: `state ${name}` }, name.replace("_", " "));
export const vmLink = (name) => element("a", { href: `#vms/${name}` }, name);
export const time = (text) => element("time", { datetime: text }, new Date(text).toLocaleString());

// Returns a cell that is labelled where the table is too narrow for its header.
export const cell = (label, ...children) => element("td", { "data-label": label }, children);
