// The tiles and panels about the workers' activity.

import { createCalibrationChart, createTimeChart } from "./charts.js";
import {
  createBarChart, createHtml, createName, createNote, createPlaceholder, findElement, formatCompact,
  formatCount, formatDuration, formatInteger, formatPercent, renderPanel, setText,
} from "./dom.js";
import { showConfusion } from "./records.js";

const NO_LABELS_MESSAGE = "No label has been scored yet.";
/** With more classes, the names do not fit above the matrix, so its columns are numbered. */
const MAX_NAMED_COLUMNS = 3;
const THROUGHPUT_LINES = [
  { key: "messages", label: "all", style: "blue" },
  { key: "events", label: "predicted", style: "green dashed" },
  { key: "examples", label: "learned", style: "violet" },
  { key: "dead_letters", label: "dead letters", style: "red dashed" },
];
const ACCURACY_LINES = [
  { key: "accuracy", label: "model", style: "blue" },
  { key: "majority", label: "majority", style: "gray" },
  { key: "last-label", label: "last-label", style: "gray dashed" },
];

const formatPeriod = ({ seconds }) => (seconds == null ? "in all" : `in the last ${formatDuration(seconds)}`);

function renderTile(tileId, value, note, isWarning = false) {
  setText(findElement(`#${tileId} strong`), value);
  setText(findElement(`#${tileId} p`), note);
  findElement(`#${tileId}`).classList.toggle("warning", isWarning);
}

function renderAccuracyTile(quality) {
  if (!quality.labels) return renderTile("accuracy-tile", "–", "no labels yet");
  const [baselineName, baselineAccuracy] = quality.baselines.reduce((best, other) => (other[1] > best[1] ? other : best));
  const lift = 100 * (quality.accuracy - baselineAccuracy);
  const note = `${Math.abs(lift).toFixed(1)} points ${lift < 0 ? "below" : "above"} ${baselineName}`;
  renderTile("accuracy-tile", formatPercent(quality.accuracy), `${note}, ${formatPeriod(quality)}`, lift < 0);
}

function renderRateTile({ rate, messages }) {
  const total = `${formatCount(messages, "message")} in all`;
  if (rate.value == null) return renderTile("rate", "–", total);
  const text = rate.value < 10 ? formatCompact(rate.value) : formatInteger(rate.value);
  renderTile("rate", text, `${formatPeriod(rate)}; ${total}`);
}

function renderLagTile({ workers, backlog }) {
  const lag = backlog.lag == null ? "–" : formatInteger(backlog.lag);
  renderTile("lag", lag, `offsets now, with ${formatCount(workers.length, "worker")}`, !workers.length);
}

function renderDeadLetterTile(deadLetters) {
  const sumCounts = (reasons) => reasons.reduce((total, [, count]) => total + count, 0);
  const count = sumCounts(deadLetters.reasons);
  const totalCount = sumCounts(deadLetters.all_reasons);
  const [topReason] = (count ? deadLetters.reasons : deadLetters.all_reasons)[0] ?? [];
  const note = [
    formatPeriod(deadLetters),
    totalCount > count && `${formatInteger(totalCount)} in all`,
    topReason && `mostly ${topReason}`,
  ];
  renderTile("dead-letters", formatInteger(count), note.filter(Boolean).join("; "), count > 0);
}

function renderTiles(report) {
  const { learned, classes, predictions, waiting, time } = report;
  renderRateTile(report);
  renderLagTile(report);
  renderAccuracyTile(report.quality);
  renderTile("learned", formatInteger(learned), `in all, in ${formatCount(classes, "class", "classes")}`);
  renderTile("novel", predictions.events ? formatPercent(predictions.novel / predictions.events) : "–",
    `of ${formatCount(predictions.events, "event")} ${formatPeriod(predictions)}`);
  renderTile("waiting", formatInteger(waiting.labels),
    waiting.labels ? `now; the oldest is ${formatDuration(time - waiting.oldest_at)} old` : "now");
  renderDeadLetterTile(report.dead_letters);
}

function renderThroughput({ points, end }) {
  const options = { formatValue: formatCompact, endTime: end };
  const content = points.length
    ? createTimeChart(findElement("#throughput .body"), points, THROUGHPUT_LINES, options)
    : createPlaceholder("No worker has been ready in this span.");
  renderPanel("throughput", null, content);
}

function renderAccuracy({ points, end }) {
  const options = {
    endTime: end,
    formatValue: formatPercent,
    formatTick: (fraction) => formatPercent(fraction, 0),
    maxValue: 1,
    showsDrift: true,
  };
  const content = points.some((point) => point.accuracy != null)
    ? createTimeChart(findElement("#accuracy .body"), points, ACCURACY_LINES, options)
    : createPlaceholder("No label has arrived in this span.");
  renderPanel("accuracy", null, content);
}

function renderClassDistribution(predictions) {
  const { events, classes, abstained, other_classes: otherClassCount, other_events: otherEventCount } = predictions;
  if (!events) return renderPanel("distribution", "", createPlaceholder("No event has been predicted yet."));
  const maxCount = Math.max(abstained, ...classes.map(([, count]) => count));
  const buildBar = (label, count, style) =>
    ({ label, fraction: count / maxCount, value: formatPercent(count / events), style });
  const bars = classes.map(([className, count]) => buildBar(createName(className), count));
  if (abstained) bars.push(buildBar(createHtml("i", {}, "abstained"), abstained, "gray"));
  if (otherClassCount) {
    const label = createHtml("i", {}, formatCount(otherClassCount, "other"));
    bars.push({ ...buildBar(label, otherEventCount, "invisible"), fraction: 0 });
  }
  renderPanel("distribution", `${formatCount(events, "event")} ${formatPeriod(predictions)}`, createBarChart(bars));
}

/** Return `fraction` as an integer percentage that is never rounded to 0 or 100. */
function formatMatrixEntry(fraction) {
  if (!fraction) return "";
  if (fraction < 0.005) return "<1";
  return fraction >= 0.995 && fraction < 1 ? ">99" : Math.round(100 * fraction);
}

function createConfusionButton(trueClass, predictedClass, ...content) {
  const attributes = {
    class: "confusion",
    "data-key": JSON.stringify([trueClass, predictedClass]),
    "aria-label": `List ${trueClass}, predicted as ${predictedClass}`,
    click: () => showConfusion(trueClass, predictedClass),
  };
  return createHtml("button", attributes, content);
}

/** Each of `rows` is [true class, its label count, the count for each predicted class]. */
function createConfusionMatrix(rows) {
  const classNames = rows.map(([className]) => className);
  const isNumbered = classNames.length > MAX_NAMED_COLUMNS;

  function createRow([trueClass, labelCount, counts], rowIndex) {
    const entries = counts.map((count, column) => {
      const fraction = count / (labelCount || 1);
      const title = `${trueClass}, predicted as ${classNames[column]}: ${formatInteger(count)} of ${formatInteger(labelCount)}`;
      const attributes = { class: column === rowIndex ? "blue" : "red", "--fraction": Math.sqrt(fraction), title };
      const text = formatMatrixEntry(fraction);
      return createHtml("td", attributes, count > 0 && createConfusionButton(trueClass, classNames[column], text));
    });
    const label = createHtml("span", { class: "label" },
      isNumbered && createHtml("small", {}, rowIndex + 1), createName(trueClass));
    return createHtml("tr", {}, createHtml("th", { scope: "row" }, label), entries);
  }

  const headers = classNames.map((className, column) =>
    createHtml("th", { scope: "col", title: className }, isNumbered ? column + 1 : createName(className)));
  return createHtml("table", { class: "matrix" }, createHtml("tr", {}, createHtml("th"), headers), rows.map(createRow));
}

function renderConfusions(quality) {
  if (!quality.labels) return renderPanel("confusions", "", createPlaceholder(NO_LABELS_MESSAGE));
  const note = `${formatCount(quality.labels, "label")} ${formatPeriod(quality)}`;
  if (quality.matrix) {
    const caption = createNote("Percent of each true class (row), by prediction (column). Click one for its events");
    return renderPanel("confusions", note, createConfusionMatrix(quality.matrix), caption);
  }
  const maxCount = quality.misclassifications[0]?.[2];
  const bars = quality.misclassifications.map(([trueClass, predictedClass, count]) => ({
    label: createConfusionButton(trueClass, predictedClass,
      createName(trueClass), createHtml("small", {}, " → "), createName(predictedClass)),
    fraction: count / maxCount,
    value: formatInteger(count),
    style: "red",
  }));
  const content = bars.length
    ? createHtml("div", { class: "misclassifications" }, createBarChart(bars))
    : createPlaceholder("No misclassifications.");
  renderPanel("confusions", `True → predicted, of ${note}. Click one for its events`, content);
}

function renderCalibration(quality) {
  if (!quality.labels) return renderPanel("calibration", "", createPlaceholder(NO_LABELS_MESSAGE));
  const note = `Confidence is off by ${(100 * quality.calibration_error).toFixed(1)} points, ${formatPeriod(quality)}`;
  renderPanel("calibration", note, createCalibrationChart(findElement("#calibration .body"), quality.bins));
}

export function renderOverview(report) {
  renderTiles(report);
  renderThroughput(report.chart);
  renderAccuracy(report.chart);
  renderClassDistribution(report.predictions);
  renderConfusions(report.quality);
  renderCalibration(report.quality);
}
