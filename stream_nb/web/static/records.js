// The panels for the latest predictions, with their filter, and for one id.

import { createErrorHandler, fetchJson } from "./api.js";
import {
  createHtml, createName, createNote, createPlaceholder, createToken, findElement, formatDateTime,
  formatPercent, formatTime, getQueryParameter, renderPanel, setQueryParameters,
} from "./dom.js";
import {
  ABSTENTION_MESSAGES, createEvidenceChart, createPredictionView, submitFeatures, suggestFeatures,
} from "./predictions.js";

const readFilter = () =>
  Object.fromEntries(["mistakes", "true", "predicted"].map((name) => [name, getQueryParameter(name)]));

function createExplanation(row) {
  const { reason, predicted_class: predictedClass, current_prediction: currentPrediction, evidence = [] } = row;
  if (reason) return createHtml("i", {}, ABSTENTION_MESSAGES[reason]);
  if (row.unknown_classes?.length) {
    return createHtml("i", {}, createName(row.unknown_classes[0]), " has no other example, or is retired");
  }
  if (currentPrediction && currentPrediction !== predictedClass) {
    return createHtml("i", {}, "the model now predicts ", createName(currentPrediction));
  }
  if (!evidence.length) return createHtml("i", {}, "no token supports it");
  return evidence.map((token) => createHtml("span", { class: "chip" }, createToken(token)));
}

function createLabelMarker({ label, predicted_class: predictedClass }) {
  if (label == null) return null;
  return label === predictedClass
    ? createHtml("span", { class: "correct", title: "Its label agrees" }, "✓")
    : createHtml("span", { class: "incorrect", title: "Its label" }, "✗ ", createName(label));
}

function createPredictionRow(row) {
  const hasClass = !row.reason && row.predicted_class != null;
  const buttonAttributes = { class: "link", title: row.id, "data-key": row.id, click: () => showRecord(row.id) };
  return createHtml("li", {},
    createHtml("time", {}, row.time == null ? "–" : formatDateTime(row.time)),
    createHtml("button", buttonAttributes, createHtml("bdi", {}, row.id)),
    createHtml("span", { class: "label" },
      hasClass ? createHtml("b", {}, createName(row.predicted_class)) : createHtml("i", {}, "abstained"),
      createLabelMarker(row),
      row.is_replayed && createHtml("small", { title: "Recomputed in a replay, and not published" }, "replayed")),
    createHtml("span", { class: "value" }, hasClass ? formatPercent(row.confidence, 0) : ""),
    createHtml("span", { class: "chips" }, createExplanation(row)));
}

/** Reload the list. Unless `isRequested`, it is frozen under the pointer, so that a click hits its row. */
export async function updateLatestPredictions(isRequested = false) {
  const filter = readFilter();
  const { rows, is_complete: isComplete, read_at: readAt } = await fetchJson("latest", filter);
  // On a touch screen :hover persists after a tap, which would freeze the list indefinitely.
  const isHovered = matchMedia("(hover: hover)").matches && findElement("#latest ol:hover");
  if ((isHovered && !isRequested) || JSON.stringify(filter) !== JSON.stringify(readFilter())) return;
  suggestFeatures(rows[0]?.features ?? "");
  const emptyText = isComplete ? "No prediction matches." : "No recent prediction matches.";
  renderPanel("latest", `As of ${formatTime(readAt)}. A late label moves its row to its own time. Click an id for why`,
    rows.length ? createHtml("ol", {}, rows.map(createPredictionRow)) : createPlaceholder(emptyText));
}

function renderFilter() {
  const filter = readFilter();
  const isConfusion = Boolean(filter.true && filter.predicted);
  const confusionOption = findElement("#latest option[value=confusion]");
  confusionOption.hidden = !isConfusion;
  confusionOption.textContent = isConfusion ? `${filter.true} → ${filter.predicted}` : "";
  findElement("#latest select").value = isConfusion ? "confusion" : filter.mistakes ? "mistakes" : "";
}

function setFilter(filter) {
  setQueryParameters({ mistakes: null, true: null, predicted: null, ...filter });
  renderFilter();
  renderPanel("latest", null, createPlaceholder("Searching…"));
  updateLatestPredictions(true).catch(createErrorHandler("latest"));
}

export function showConfusion(trueClass, predictedClass) {
  setFilter({ true: trueClass, predicted: predictedClass });
  findElement("#latest").scrollIntoView({ block: "nearest" });
}

function createMistakeView(mistake) {
  const { prediction, label, unknown_classes: unknownClasses, probabilities, prior, evidence } = mistake;
  if (unknownClasses.length) {
    return createHtml("p", { class: "cause" }, createName(unknownClasses[0]), " has no other example, or is retired.");
  }
  const hasChanged = probabilities[label] > probabilities[prediction];
  return [
    createHtml("p", { class: "cause" }, "Without this example's counts, the model gives ",
      createName(prediction), ` ${formatPercent(probabilities[prediction])} and `,
      createName(label), ` ${formatPercent(probabilities[label])}.`,
      hasChanged && " Other examples have changed its answer."),
    createEvidenceChart([...evidence, { token: "(prior)", weight: prior }], prediction, label),
  ].flat();
}

function createServedView({ served, label, learned, mistake }) {
  const unservedText = mistake
    ? ["Not served; scored as", createHtml("b", {}, createName(mistake.prediction))]
    : ["No prediction was served."];
  const servedText = served?.prediction == null
    ? (served ? [`No prediction: ${ABSTENTION_MESSAGES[served.reason]}.`] : unservedText)
    : [served.rebuilt ? "Recomputed" : "Served", createHtml("b", {}, createName(served.prediction)),
      formatPercent(served.confidence)];
  const labelText = label?.label == null
    ? [label ? "Its label was retracted." : "It has no label."]
    : [learned ? "Labeled" : "Waiting label", createHtml("b", {}, createName(label.label)),
      label.labeller && createName(`by ${label.labeller}`), label.at > 0 && `at ${formatDateTime(label.at)}`];
  return [servedText, labelText].map((text) => createHtml("p", { class: "label" }, text));
}

async function showRecord(id) {
  setQueryParameters({ id });
  findElement("#record").hidden = false;
  findElement("#record h2").replaceChildren("Id ", createName(id));
  renderPanel("record", "", createPlaceholder("Searching…"));
  findElement("#record").scrollIntoView({ block: "nearest" });
  const report = await fetchJson("record", { id }).catch((error) => ({ error }));
  if (id !== getQueryParameter("id")) return;
  if (report.error) return createErrorHandler("record")(report.error);
  const { features, mistake, today } = report;
  const todayNote = createNote(`The current model${report.learned ? ", which has learned this id" : ""}:`);
  renderPanel("record", `As of ${formatTime(report.read_at)}`,
    createServedView(report),
    features && createHtml("pre", { tabindex: 0 }, features),
    mistake ? createMistakeView(mistake) : today && [todayNote, ...createPredictionView(today)],
    features && createHtml("button", { class: "action", click: () => submitFeatures(features) }, "Try this event"));
}

export function initializeRecordPanels() {
  renderFilter();
  findElement("#latest select").addEventListener("change", ({ target }) => {
    if (target.value !== "confusion") setFilter({ mistakes: target.value && "1" });
  });
  findElement("#latest form").addEventListener("submit", (event) => {
    event.preventDefault();
    showRecord(findElement("#latest input").value);
  });
  if (getQueryParameter("id")) showRecord(getQueryParameter("id"));
}
