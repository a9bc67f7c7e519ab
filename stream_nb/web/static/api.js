// Requests to the dashboard's server, which may be behind a reverse proxy.

import { createHtml, renderPanel } from "./dom.js";

const REQUEST_TIMEOUT_MS = 300_000;

export class LoginError extends Error {}

/** Return the JSON of `api/path`. Null and empty `parameters` are omitted. */
export async function fetchJson(path, parameters = {}, options = {}) {
  // Not relative to the page's URL, which may hold credentials that fetch() rejects.
  const url = new URL(`api/${path}`, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), redirect: "manual", ...options });
  if (response.type === "opaqueredirect" || response.status === 401) throw new LoginError("The login has expired.");
  const body = await response.json().catch(() => null); // a proxy's error page is HTML
  if (!response.ok || body == null) throw new Error(body?.error ?? `Unexpected response with status ${response.status}.`);
  return body;
}

export const createErrorHandler = (panelId) => (error) =>
  renderPanel(panelId, null, createHtml("p", { class: "error" }, error.message));
