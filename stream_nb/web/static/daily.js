// The panels for quality by day, and for the comparison with a challenger.

import {
  createHtml, createName, createPlaceholder, findElement, formatCount, formatDateTime, formatInteger,
  formatPercent, formatTime, renderPanel,
} from "./dom.js";

const formatShare = (count, total) => (total ? formatPercent(count / total) : "–");

/** Return a scrollable table. Each of `rows` is a header and its values. */
function createTable(key, headers, rows) {
  return createHtml("div", { class: "scroll", tabindex: 0, "data-key": key },
    createHtml("table", { class: "counts" },
      createHtml("thead", {}, createHtml("tr", {}, headers.map((text) => createHtml("th", { scope: "col" }, text)))),
      createHtml("tbody", {}, rows.map(([header, ...values]) => createHtml("tr", {},
        createHtml("th", { scope: "row" }, header), values.map((value) => createHtml("td", {}, value)))))));
}

export function renderDailyQuality({ days, read_at: readAt }) {
  if (!days.length) return renderPanel("daily", "", createPlaceholder("No day has a prediction or a label yet."));
  const rows = days.toReversed().map((day) => [
    day.date,
    formatShare(day.correct, day.scored),
    formatShare(Math.max(...Object.values(day.baselines)), day.scored),
    formatInteger(day.scored),
    formatInteger(day.served),
    formatShare(day.abstained, day.served),
  ]);
  renderPanel("daily", `By UTC day, for up to 90 days, as of ${formatTime(readAt)}`,
    createTable("days", ["Day", "Accuracy", "Best baseline", "Labels", "Events", "Abstained"], rows));
}

export function renderChallenger({ comparison, error, read_at: readAt }) {
  findElement("#challenger").hidden = !comparison && !error;
  if (error) return renderPanel("challenger", "", createHtml("p", { class: "error" }, error));
  if (!comparison) return;
  const { labels, first, last, champion, challenger, p_value: pValue, better } = comparison;
  if (!labels) return renderPanel("challenger", "", createPlaceholder("The two models have scored no label in common."));
  const rows = [champion, challenger].map((result) => [
    createName(result.model),
    formatPercent(result.accuracy),
    formatPercent(result.balanced_accuracy),
    formatShare(result.abstained, labels),
    formatInteger(result.only_correct),
  ]);
  const conclusion = better == null ? "Chance can explain the difference" : [createName(better), " is more accurate"];
  const period = `from ${formatDateTime(first)} to ${formatDateTime(last)}`;
  renderPanel("challenger", `${formatCount(labels, "label")} that both scored, ${period}, as of ${formatTime(readAt)}`,
    createHtml("p", {}, conclusion, pValue < 0.001 ? " (p < 0.001)." : ` (p = ${pValue.toFixed(3)}).`),
    createTable("models", ["Model", "Accuracy", "Balanced", "Abstained", "Only one correct"], rows));
}
