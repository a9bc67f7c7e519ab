// The status badge and the banners: what is wrong, and what to do about it.

import { createHtml, findElement, formatCount, formatDateTime, formatDuration, formatInteger, setText } from "./dom.js";

const IDLE_THRESHOLD_SECONDS = 15;
/** By state. Without a `text`, the report's error is shown. */
const STATE_NOTICES = {
  "no-model": {
    title: "No data yet",
    text: "Redis holds no model of this name. Start a worker with “stream-nb run”, or check --model and --redis.",
    color: "gray",
  },
  "no-data": {
    title: "No data yet",
    text: "The model exists, and has had no message. Send some with “stream-nb send FILE”.",
    color: "gray",
  },
  gone: {
    title: "The model is gone",
    text: "Redis no longer holds this model, and workers refuse to start without it. Check --redis. Then restore "
      + "an export with “stream-nb import FILE”, or replay the input with “stream-nb run --rebuild”.",
    color: "red",
  },
  down: { title: "Redis is down", color: "red" },
  unreadable: { title: "The model cannot be read", color: "red" },
  unauthorized: { title: "The login has expired", text: "Reload this page to log in again.", color: "red" },
  disconnected: {
    title: "The dashboard is not answering",
    text: "Check “stream-nb dashboard”, and any proxy in front of it. This page keeps retrying.",
    color: "red",
  },
};
const INPUT_WARNINGS = {
  dead_lettered: { title: "Messages are rejected", outcome: "dead letters", command: "dead-letters" },
  waiting: { title: "Labels find no event", outcome: "labels that wait for their event", command: "doctor" },
  skipped: { title: "Every message is skipped", outcome: "skipped", command: "doctor" },
};

function describeLag(backlog) {
  if (backlog?.error) return `The lag is unknown: ${backlog.error}`;
  return backlog?.lag == null ? "" : `The lag is ${formatCount(backlog.lag, "offset")}.`;
}

function buildWorkerNotice({ state, format, workers, failure, backlog }) {
  const describeWorkers = (matches) => matches.map(({ name, reason }) => `${name}: ${reason}\n`).join("");
  const blockedWorkers = workers.filter((worker) => worker.state === "blocked");
  if (blockedWorkers.length) {
    const title = blockedWorkers.length > 1 ? `${blockedWorkers.length} workers are blocked` : "A worker is blocked";
    return { title, text: describeWorkers(blockedWorkers) + describeLag(backlog), color: "red" };
  }
  if (workers.some((worker) => worker.state === "ready")) return null;
  if (workers.length) {
    return { title: "No worker is ready yet", text: describeWorkers(workers) + describeLag(backlog), color: "amber" };
  }
  if (state === "no-model" || state === "gone") return null;
  if (format === 1) {
    const text = `Workers of release 0.1.0 report no status and no history. Upgrade them. ${describeLag(backlog)}`;
    return { title: "The workers' state is unknown", text, color: "amber" };
  }
  const cause = failure ? `${failure.name} exited at ${formatDateTime(failure.reported_at)}: ${failure.reason}\n` : "";
  const text = `${cause}${describeLag(backlog)} Start a worker with “stream-nb run”.`.trim();
  return { title: "No worker is running", text, color: "red" };
}

function buildInputNotice({ outcome, count, messages, reasons }) {
  const warning = INPUT_WARNINGS[outcome];
  const reasonCounts = reasons.map(([reason, reasonCount]) => `${reason} (${formatInteger(reasonCount)})`).join(", ");
  const text = `${formatInteger(count)} of the last ${formatCount(messages, "message")} were ${warning.outcome}`
    + `${outcome === "dead_lettered" ? `: ${reasonCounts}` : ""}. “stream-nb ${warning.command}” has the details.`;
  return { title: warning.title, text, color: "amber" };
}

/** Return the notices of `report`, most severe first. */
function buildNotices(report, staleTime) {
  const stateNotice = STATE_NOTICES[report.state];
  if (!report.workers) {
    const staleNote = staleTime ? ` The values below are from ${formatDateTime(staleTime)}.` : "";
    return [{ ...stateNotice, text: (stateNotice.text ?? report.error) + staleNote }];
  }
  const notices = [buildWorkerNotice(report), report.input_warning && buildInputNotice(report.input_warning)];
  if (report.state === "gone") notices.unshift(stateNotice);
  else if (!notices[0]) notices.push(stateNotice);
  return notices.filter(Boolean);
}

function getActivityStatus({ time, last_message_at: lastMessageAt }) {
  if (lastMessageAt == null) return { title: "No message yet", color: "gray" };
  if (time - lastMessageAt <= IDLE_THRESHOLD_SECONDS) return { title: "Live", color: "green" };
  return { title: `No message for ${formatDuration(time - lastMessageAt)}`, color: "gray" };
}

/** `staleTime` is the time of the older values that remain on the page, if any do. */
export function renderNotices(report, staleTime) {
  const notices = buildNotices(report, staleTime);
  const status = notices[0] ?? getActivityStatus(report);
  setText(findElement("#status"), status.title);
  findElement("#status").className = status.color;
  document.title = [notices[0]?.title, report.model, "stream-nb"].filter(Boolean).join(" · ");

  const container = findElement("#notices");
  while (container.children.length > notices.length) container.lastChild.remove();
  notices.forEach(({ title, text, color }, index) => {
    const card = container.children[index]
      ?? container.appendChild(createHtml("section", {}, createHtml("h2"), createHtml("p")));
    card.className = `card ${color}`;
    setText(card.firstChild, title);
    setText(card.lastChild, text);
  });
}
