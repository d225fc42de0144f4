// A VM's console. The controller runs the terminal emulator, so this shows its lines and sends keys.
import { sleep } from "./api.js";
import { element } from "./dom.js";

// What a terminal sends for the keys that type no text.
const KEYS = {
  Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b",
  Insert: "\x1b[2~", Delete: "\x1b[3~", PageUp: "\x1b[5~", PageDown: "\x1b[6~",
  F1: "\x1bOP", F2: "\x1bOQ", F3: "\x1bOR", F4: "\x1bOS", F10: "\x1b[21~",
};
const CURSOR_KEYS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
// The most bytes that one request carries.
const MAX_INPUT = 4096;

function span({ text, foreground, background, marks }) {
  const node = element("span", { class: marks }, text);
  if (foreground) node.style.setProperty("--ink", foreground);
  if (background) node.style.setProperty("--paper", background);
  return node;
}

// Returns what `event` sends, or nothing if the browser is to handle it: text, a paste, or Shift-Tab, which leaves.
function sequence({ key, ctrlKey, shiftKey, altKey, metaKey }, hasApplicationKeys) {
  if (metaKey || altKey || (shiftKey && (ctrlKey || key === "Tab"))) return undefined;
  if (key in CURSOR_KEYS) return `\x1b${hasApplicationKeys ? "O" : "["}${CURSOR_KEYS[key]}`;
  if (ctrlKey) return /^[a-uw-z[\\\]]$/.test(key) ? String.fromCharCode(key.charCodeAt(0) & 31) : undefined;
  return KEYS[key];
}

// Fills `container` with the console of the VM `name`, for as long as it is on the page.
export function attachConsole(session, container, name) {
  const screen = element("pre", { id: "screen", tabindex: 0 });
  const input = element("textarea", { id: "keys", rows: 1, autocapitalize: "off", spellcheck: "false", "aria-label": "Keys for the console" });
  input.placeholder = "Type here. Shift-Tab leaves.";
  container.append(screen, input);
  let [hasApplicationKeys, waiting, isSending] = [false, [], false];

  // One request at a time keeps the keys in order.
  async function type(text) {
    waiting = waiting.concat([...new TextEncoder().encode(text)]);
    if (isSending) return;
    isSending = true;
    while (waiting.length > 0) {
      const data = btoa(String.fromCharCode(...waiting.splice(0, MAX_INPUT)));
      await session.api.call("POST", `v1/vms/${name}/console`, { data }).catch((error) => {
        waiting = [];
        session.notify(`The keys were not sent: ${error.message}.`);
      });
    }
    isSending = false;
  }
  input.addEventListener("keydown", (event) => {
    const keys = !event.isComposing && sequence(event, hasApplicationKeys);
    if (!keys) return;
    event.preventDefault();
    type(keys);
  });
  const typeText = ({ isComposing }) => {
    if (isComposing) return;
    type(input.value.replaceAll("\n", "\r"));
    input.value = "";
  };
  input.addEventListener("input", typeText);
  input.addEventListener("compositionend", typeText);
  screen.addEventListener("click", () => getSelection().isCollapsed && input.focus({ preventScroll: true }));

  (async () => {
    let from = null;
    while (container.isConnected) {
      const reply = await session.api.get(`vms/${name}/screen?from=${from ?? 0}&wait_ms=${from === null ? 0 : 2000}`).catch(() => null);
      if (reply && reply.end !== from) {
        const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 20;
        screen.replaceChildren(...reply.lines.map((line) => element("div", {}, line.map(span))));
        if (isAtEnd) screen.scrollTop = screen.scrollHeight;
        [from, hasApplicationKeys] = [reply.end, reply.application_keys];
      }
      await sleep(reply ? 30 : 1000);
    }
  })();
  return (canType) => (input.hidden = !canType);
}
