// The panels for each class's top tokens, and for one field's frequency and likelihood tables.

import {
  createBarChart, createHtml, createName, createNote, createPlaceholder, createToken, findElement,
  formatCount, formatInteger, formatPercent, formatTime, renderPanel,
} from "./dom.js";

const MAX_VISIBLE_CLASSES = 12;
const TOKEN_TYPE_HEADINGS = { value: "values", word: "words", middle: "ranges" };
const EMPTY_MODEL_MESSAGE = "Nothing has been learned yet.";

function createClassCard({ name, examples, tokens }) {
  const bars = tokens.map((token) => ({
    label: createToken(token),
    fraction: token.class_frequency,
    value: createHtml("span", { title: `${formatPercent(token.other_frequency)} of other examples have it` },
      formatPercent(token.class_frequency, 0)),
  }));
  return createHtml("div", {},
    createHtml("h3", { class: "label" }, createName(name), createHtml("small", {}, formatCount(examples, "example"))),
    createBarChart(bars));
}

export function renderTopTokens({ classes, read_at: readAt }) {
  const searchInput = findElement("#tokens input");
  const query = searchInput.value.trim().toLowerCase();
  const matchingClasses = classes.filter(({ name }) => name.toLowerCase().includes(query));
  const hiddenCount = matchingClasses.length - MAX_VISIBLE_CLASSES;
  searchInput.hidden = classes.length <= MAX_VISIBLE_CLASSES && !query;
  const note = `Common in the class and rare outside it, with the share of all its examples, as of ${formatTime(readAt)}`;
  renderPanel("tokens", note,
    createHtml("div", { class: "classes" }, matchingClasses.slice(0, MAX_VISIBLE_CLASSES).map(createClassCard)),
    !matchingClasses.length && createPlaceholder(classes.length ? "No class name matches." : EMPTY_MODEL_MESSAGE),
    hiddenCount > 0
      && createNote(`And ${formatCount(hiddenCount, "smaller class", "smaller classes")}: find one by name.`));
}

/** Return the frequency table and the likelihood table of one token type, and a truncation note. */
function createTablePair(table) {
  const { classes, totals, rows, token_count: tokenCount, class_count: classCount } = table;
  const heading = TOKEN_TYPE_HEADINGS[table.token_type];
  const getLikelihood = (count, column) => count / totals[column];
  const maxLikelihood = Math.max(...rows.flatMap(([, counts]) => counts.map(getLikelihood)), 1e-9);

  const createFrequencyCell = (count) => createHtml("td", { class: count ? null : "zero" }, formatInteger(count));
  const createLikelihoodCell = (count, column) =>
    createHtml("td", { class: count ? null : "zero", "--fraction": getLikelihood(count, column) / maxLikelihood },
      count ? getLikelihood(count, column).toPrecision(2) : 0);

  function createTable(title, createCell, footerRow) {
    const headerRow = createHtml("tr", {},
      createHtml("th", {}, heading),
      classes.map((className) => createHtml("th", { scope: "col" }, createName(className))));
    const bodyRows = rows.map(([token, counts]) =>
      createHtml("tr", {}, createHtml("th", { scope: "row" }, createName(token)), counts.map(createCell)));
    return createHtml("div", {},
      createHtml("h3", {}, title),
      createHtml("div", { class: "scroll", tabindex: 0, "data-key": `${title} ${heading}` },
        createHtml("table", { class: "counts" },
          createHtml("thead", {}, headerRow),
          createHtml("tbody", {}, bodyRows, footerRow))));
  }

  const totalsRow = createHtml("tr", {},
    createHtml("th", {}, createHtml("i", {}, "total")),
    totals.map((total) => createHtml("td", {}, formatInteger(total))));
  const truncations = [
    tokenCount > rows.length && `${rows.length} most frequent of ${formatInteger(tokenCount)} ${heading}`,
    classCount > classes.length && `${classes.length} of ${formatInteger(classCount)} classes that have most of them`,
  ].filter(Boolean);
  return [
    createHtml("div", { class: "table-pair" },
      createTable("Frequency", createFrequencyCell, totalsRow),
      createTable("Likelihood", createLikelihoodCell)),
    createNote(truncations.length ? `The ${truncations.join(", and the ")}. “stream-nb table” has the rest.` : ""),
  ];
}

export function renderFieldTables({ fields, field, tables, read_at: readAt }) {
  const select = findElement("#tables select");
  // Replacing the options closes an open dropdown, so they are replaced only when they change.
  if (JSON.stringify([...select.options].map((option) => option.value)) !== JSON.stringify(fields)) {
    select.replaceChildren(...fields.map((name) => createHtml("option", { value: name }, name)));
  }
  select.value = field;
  select.hidden = !fields.length;
  const note = `All examples; a likelihood is a count over its class's total, before smoothing. As of ${formatTime(readAt)}`;
  renderPanel("tables", note, tables.length ? tables.flatMap(createTablePair) : createPlaceholder(EMPTY_MODEL_MESSAGE));
}
