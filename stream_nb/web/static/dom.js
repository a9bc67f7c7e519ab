// Element builders and number formats. Text enters the page only as text nodes and attribute values.

export const findElement = (selector) => document.querySelector(selector);

/** An attribute named `--*` sets a CSS variable, and a function value adds an event listener. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Return a class, field or token name that is isolated for bidi text, and wraps at separators. */
export const createName = (text) => createHtml("bdi", { class: "name", title: text },
  text.split(/(?<=[_./:])/).map((part, index) => [index > 0 && createHtml("wbr"), part]));

export const createToken = ({ field, token }) =>
  [field && createHtml("small", {}, createName(field)), createName(token)];

export const createNote = (text) => createHtml("p", { class: "note" }, text);

export const createPlaceholder = (text) => createHtml("p", { class: "empty" }, text);

/** Return a bar chart. Each of `bars` is {label, fraction, value, style}; `fraction` sets the width. */
export const createBarChart = (bars) =>
  createHtml("div", { class: "bars" }, bars.map(({ label, fraction, value, style = "" }) => [
    createHtml("span", { class: "label" }, label),
    createHtml("span", { class: `bar ${style}`, "--fraction": fraction }),
    createHtml("span", { class: "value" }, value),
  ]));

/** Set the text of `element`. Rewriting the same text would make a live region announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Replace a panel's content, and its note unless `note` is null. Scroll positions are preserved, and
 * so is the focus of an element that has a `data-key`.
 */
export function renderPanel(panelId, note, ...content) {
  const body = findElement(`#${panelId} .body`);
  if (body.querySelector("button:active")) return; // replacing a pressed button would lose its click
  if (note != null) setText(findElement(`#${panelId} .note`), note);
  const focusedKey = body.contains(document.activeElement) && document.activeElement.dataset.key;
  const findScrollContainers = () => [...document.querySelectorAll(`#${panelId} .scroll`)];
  const positions = findScrollContainers().map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
  body.replaceChildren(...content.flat().filter(Boolean));
  if (focusedKey) {
    const candidates = [...body.querySelectorAll("[data-key]")];
    (candidates.find(({ dataset }) => dataset.key === focusedKey) ?? candidates[0])?.focus({ preventScroll: true });
  }
  findScrollContainers().forEach((container, index) => {
    if (positions[index]) container.scrollTo(...positions[index]);
  });
}

const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const formatInteger = (number) => Math.round(number).toLocaleString("en");
export const formatCompact = (number) => COMPACT_FORMAT.format(number);
export const formatPercent = (fraction, digits = 1) => `${(100 * fraction).toFixed(digits)}%`;
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatInteger(count)} ${count === 1 ? singular : plural}`;
export const formatTime = (timestamp, includeSeconds = true) =>
  new Date(timestamp * 1000).toLocaleTimeString("en-GB", { timeStyle: includeSeconds ? "medium" : "short" });

/** Return the local time, with the date unless that is today. */
export function formatDateTime(timestamp) {
  const date = new Date(timestamp * 1000);
  if (date.toDateString() === new Date().toDateString()) return formatTime(timestamp);
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${formatTime(timestamp)}`;
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export const getQueryParameter = (name) => new URLSearchParams(location.search).get(name);

/** Keep `values` in the URL, so that a reload or a link restores them. An empty one is removed. */
export function setQueryParameters(values) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(values)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  history.replaceState(null, "", `?${query}`);
}
