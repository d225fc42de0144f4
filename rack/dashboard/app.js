// Logs in, polls the API, says how old the data is, and shows the page that the address names.
import { act } from "./actions.js";
import { Api, Refusal, sleep } from "./api.js";
import { bricksPage } from "./bricks.js";
import { element, update } from "./dom.js";
import { checkpointsPage, eventsPage, groupsPage } from "./lists.js";
import { summary, trouble } from "./trouble.js";
import { vmPage } from "./vm-page.js";
import { recordFaults, vmsPage } from "./vm-table.js";

const POLL_INTERVAL_MS = 1000;
// Data that is older than this is not shown as current, even if no request has failed yet.
const STALE_AFTER_MS = 7000;
const NOTICE_TIME_MS = 6000;
const PAGES = { vms: vmsPage, bricks: bricksPage, checkpoints: checkpointsPage, groups: groupsPage, events: eventsPage };

const login = document.getElementById("login");
let current = null;

// All that belongs to one login. Its elements and its requests end with it.
class Session {
  root = document.getElementById("session").content.firstElementChild.cloneNode(true);
  // The last complete answer: `caller`, `bricks`, `vms`, `checkpoints` and `groups`.
  rack = null;
  // Each VM's recent fault rates.
  faults = new Map();
  #askedAt = null;
  #failure = null;
  #notice = { text: "", until: 0 };
  #page = null;

  constructor(token) {
    this.api = new Api(token);
    this.part("logout").addEventListener("click", () => logOut(""));
    this.part("page").addEventListener("click", ({ target, detail }) => {
      // The second click of a double click does nothing.
      if (target.dataset.action && detail < 2) act(this, target.dataset.action, target.dataset.name);
    });
    document.body.append(this.root);
    this.navigate();
    this.#poll();
  }

  part(id) {
    return this.root.querySelector(`#${id}`);
  }

  get isStale() {
    return this.#failure !== null || Date.now() - this.#askedAt > STALE_AFTER_MS;
  }

  notify(text) {
    this.#notice = { text, until: Date.now() + NOTICE_TIME_MS };
    this.drawStatus();
  }

  // A page is a function that fills a container, and returns the function that draws new data.
  navigate() {
    const [path, filter = ""] = location.hash.slice(1).split("?");
    const [wanted, name] = path.split("/");
    const tab = Object.hasOwn(PAGES, wanted) ? wanted : "vms";
    for (const link of this.root.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
    const container = element("div");
    this.part("page").replaceChildren(container);
    const isVm = tab === "vms" && /^\w[\w.-]*$/.test(name ?? "");
    this.#page = isVm ? vmPage(this, container, name) : PAGES[tab](this, container, filter);
    if (this.rack) this.#page(this.rack);
  }

  async #poll() {
    while (this.api.isOpen) {
      const askedAt = Date.now();
      try {
        const routes = ["token", "bricks", "vms", "checkpoints", "groups"];
        const [caller, bricks, vms, checkpoints, groups] = await Promise.all(routes.map((route) => this.api.get(route)));
        [this.rack, this.#askedAt, this.#failure] = [{ caller, bricks, vms, checkpoints, groups }, askedAt, null];
      } catch (error) {
        if (error.status === 401 && current === this) return logOut("That token is not valid.");
        if (error.status === 403 && current === this) return logOut("That token is for bricks, and cannot read the rack.");
        this.#failure = await this.#explain(error);
      }
      if (!this.#failure) this.#draw();
      this.drawStatus();
      await sleep(POLL_INTERVAL_MS);
    }
  }

  async #explain(error) {
    if (!(error instanceof Refusal)) return ["The controller does not answer."];
    if (error.status !== 503) return [`The controller has failed: ${error.message}.`];
    const leader = await this.api.call("GET", "leader").catch(() => null);
    if (!/^https?:\/\//.test(leader)) return ["No controller leads the rack."];
    return ["This controller does not lead. ", element("a", { href: leader }, "Open the leader"), "."];
  }

  #draw() {
    const { name, role, project } = this.rack.caller;
    recordFaults(this.faults, this.rack.vms);
    update(this.part("who"), `${name} (${role}${project ? ` of ${project}` : ""})`);
    update(this.part("trouble"), trouble(this.rack));
    update(this.part("summary"), summary(this.rack));
    this.#page(this.rack);
  }

  drawStatus() {
    const { isStale } = this;
    this.root.classList.toggle("stale", isStale && (this.rack ?? this.#failure) !== null);
    this.part("page").disabled = isStale;
    for (const button of this.root.querySelectorAll("dialog .confirm:not(.used)")) button.disabled = isStale;
    const age = `This data is ${Math.round((Date.now() - this.#askedAt) / 1000)} s old, and actions are off.`;
    let words = Date.now() < this.#notice.until ? this.#notice.text : "Up to date.";
    if (!this.rack) words = this.#failure ?? "Connecting…";
    else if (isStale) words = [this.#failure ?? "The controller does not answer.", " ", age];
    update(this.part("status"), element("span", {}, words));
  }
}

function logIn(token) {
  sessionStorage.token = token;
  login.hidden = true;
  current = new Session(token);
}

function logOut(cause) {
  current?.api.close();
  current?.root.remove();
  current = null;
  sessionStorage.removeItem("token");
  history.replaceState(null, "", location.pathname);
  login.hidden = false;
  document.getElementById("login-error").textContent = cause;
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  const field = document.getElementById("token");
  // A token that has been through a chat or a word processor may have gained quotes.
  const token = field.value.replace(/^[\s"'`\p{Pi}\p{Pf}„]+|[\s"'`\p{Pi}\p{Pf}]+$/gu, "");
  if (!/^[!-~]+$/.test(token)) return logOut("That is not a token: it has spaces or unusual characters.");
  field.value = "";
  logIn(token);
});
addEventListener("hashchange", () => current?.navigate());
setInterval(() => current?.drawStatus(), 500);

if (sessionStorage.token) logIn(sessionStorage.token);
else login.hidden = false;
