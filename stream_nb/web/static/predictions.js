// A prediction with its evidence, and the panel that predicts an event that the user enters.

import { createErrorHandler, fetchJson } from "./api.js";
import {
  createBarChart, createHtml, createName, createNote, createToken, findElement, formatPercent, renderPanel,
} from "./dom.js";

export const ABSTENTION_MESSAGES = {
  untrained: "the model has learned fewer than two classes",
  "no-evidence": "the event has no evidence for any class",
  "low-confidence": "the predicted class is below --min-confidence",
  novel: "the event is above --max-novelty",
};

/** Return a caption and a bar for each token's log odds of `firstClass` against `secondClass`. */
export function createEvidenceChart(evidence, firstClass, secondClass) {
  if (!evidence.length) return [];
  const maxWeight = Math.max(...evidence.map(({ weight }) => Math.abs(weight)), 1e-9);
  const bars = evidence.map((token) => ({
    label: createToken(token),
    fraction: Math.abs(token.weight) / maxWeight,
    value: `${token.weight < 0 ? "−" : "+"}${Math.abs(token.weight).toFixed(2)}`,
    style: token.weight < 0 ? "red" : "green",
  }));
  return [
    createHtml("p", { class: "note" }, "Log odds for ", createName(firstClass), " against ", createName(secondClass)),
    createBarChart(bars),
  ];
}

export function createPredictionView(report) {
  const { prediction, confidence, reason, novelty, probabilities, compared, evidence } = report;
  const result = reason
    ? createHtml("p", { class: "prediction" }, `No prediction: ${ABSTENTION_MESSAGES[reason]}.`)
    : createHtml("p", { class: "prediction label" },
      createHtml("b", {}, createName(prediction)), formatPercent(confidence));
  const probabilityBars = probabilities
    .filter(([, probability], rank) => rank < 2 || probability >= 0.001)
    .map(([className, probability]) =>
      ({ label: createName(className), fraction: probability, value: formatPercent(probability) }));
  return [
    result,
    createBarChart(probabilityBars),
    ...createEvidenceChart(evidence, ...compared),
    novelty > 0 && createNote(`Novelty ${novelty.toFixed(2)}: 0 is familiar, 1 is never seen`),
    report.unseen_fields.length > 0 && createNote(`Ignored unseen fields: ${report.unseen_fields.join(", ")}`),
  ];
}

/** Fill the panel with `features`, unless the user has used it. */
export function suggestFeatures(features) {
  const textarea = findElement("#try textarea");
  if (!textarea.dataset.touched && !textarea.value) textarea.value = features;
}

export function submitFeatures(features) {
  findElement("#try textarea").value = features;
  findElement("#try form").requestSubmit();
  findElement("#try").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

export function initializeTryPanel() {
  const textarea = findElement("#try textarea");
  textarea.addEventListener("focus", () => (textarea.dataset.touched = "true"));
  findElement("#try form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!textarea.value.trim()) {
      const hint = "Paste an event's features, or a whole message, as one JSON object.";
      return renderPanel("try", null, createHtml("p", { class: "hint" }, hint));
    }
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: textarea.value };
    fetchJson("try", {}, request)
      .then((report) => renderPanel("try", null, createPredictionView(report)), createErrorHandler("try"));
  });
}
