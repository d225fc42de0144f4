// Calls the controller's API with one login's token.

// A request for data fails after this time, so that a frozen controller is noticed.
const READ_TIMEOUT_MS = 5000;
const CHANGE_TIMEOUT_MS = 30000;

// A reply that is not a success.
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Api {
  #token;
  #end = new AbortController();

  constructor(token) {
    this.#token = token;
  }

  // Ends all requests, and fails all later ones.
  close() {
    this.#end.abort();
  }

  get isOpen() {
    return !this.#end.signal.aborted;
  }

  // Returns the reply's JSON, or its text if it is an image.
  async call(method, route, body) {
    const timeout = AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS);
    const reply = await fetch(route, {
      method,
      headers: { Authorization: `Bearer ${this.#token}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.any([this.#end.signal, timeout]),
    });
    const text = await reply.text();
    const value = reply.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : text;
    if (!reply.ok) throw new Refusal(reply.status, value.fault_message ?? `the status is ${reply.status}`);
    return value;
  }

  get(route) {
    return this.call("GET", `v1/${route}`);
  }
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
