// Polls the server for each part of the page at its own interval.

import { createErrorHandler, fetchJson, LoginError } from "./api.js";
import { renderFieldTables, renderTopTokens } from "./counts.js";
import { renderChallenger, renderDailyQuality } from "./daily.js";
import { findElement, getQueryParameter, setQueryParameters, setText } from "./dom.js";
import { renderNotices } from "./notices.js";
import { renderOverview } from "./overview.js";
import { initializeTryPanel } from "./predictions.js";
import { initializeRecordPanels, updateLatestPredictions } from "./records.js";

const OVERVIEW_TIMEOUT_MS = 15_000;
const PAUSED_POLL_MS = 250;

let overview = { state: "disconnected" };
/** The last report of a live model. It stays on the page during an outage. */
let liveOverview = null;
let topTokens = null;

function renderPage() {
  const isStale = Boolean(liveOverview) && overview.state !== "live";
  renderNotices(overview, isStale && liveOverview.time);
  setText(findElement("#model"), overview.model ?? "");
  findElement("main").hidden = !liveOverview;
  findElement("main").classList.toggle("stale", isStale);
  if (liveOverview) renderOverview(liveOverview);
}

async function updateOverview() {
  try {
    const options = { signal: AbortSignal.timeout(OVERVIEW_TIMEOUT_MS) };
    overview = await fetchJson("overview", { span: findElement("#span").value }, options);
    if (!overview.error) liveOverview = overview.state === "live" ? overview : null;
  } catch (error) {
    overview = { model: overview.model, state: error instanceof LoginError ? "unauthorized" : "disconnected" };
  }
  renderPage();
}

async function updateTopTokens() {
  topTokens = await fetchJson("tokens");
  renderTopTokens(topTokens);
}

async function updateFieldTables() {
  const field = getQueryParameter("field");
  const report = await fetchJson("table", { field });
  if (field === getQueryParameter("field")) renderFieldTables(report);
}

/**
 * Call `update` every `intervalSeconds`, except in a hidden tab. With a `panelId`, call it only
 * while the model is live, and show its errors in that panel's note.
 */
async function pollServer(intervalSeconds, update, panelId) {
  const isActive = !document.hidden && (!panelId || overview.state === "live");
  try {
    if (isActive) await update();
  } catch (error) {
    if (panelId) findElement(`#${panelId} .note`).textContent = error.message;
    else throw error;
  } finally {
    setTimeout(pollServer, isActive ? intervalSeconds * 1000 : PAUSED_POLL_MS, intervalSeconds, update, panelId);
  }
}

/** Keep the value of the select at `selector` in the query parameter `name`. */
function bindQueryParameter(name, selector, onChange) {
  const select = findElement(selector);
  const initialValue = getQueryParameter(name);
  if ([...select.options].some((option) => option.value === initialValue)) select.value = initialValue;
  select.addEventListener("change", () => {
    setQueryParameters({ [name]: select.value });
    onChange();
  });
}

function applyTheme() {
  document.documentElement.style.colorScheme = findElement("#theme").value;
}

bindQueryParameter("theme", "#theme", applyTheme);
bindQueryParameter("span", "#span", updateOverview);
bindQueryParameter("field", "#tables select", () => updateFieldTables().catch(createErrorHandler("tables")));
applyTheme();
initializeTryPanel();
initializeRecordPanels();
findElement("#tokens input").addEventListener("input", () => topTokens && renderTopTokens(topTokens));
addEventListener("resize", () => liveOverview && renderOverview(liveOverview));

pollServer(1, updateOverview);
pollServer(2, updateLatestPredictions, "latest");
pollServer(5, updateTopTokens, "tokens");
pollServer(5, updateFieldTables, "tables");
pollServer(5, async () => renderDailyQuality(await fetchJson("daily")), "daily");
pollServer(5, async () => renderChallenger(await fetchJson("challenger")), "challenger");
