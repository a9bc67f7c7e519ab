// The time chart and the calibration chart. Both are drawn at their container's size in pixels, so
// that text is never stretched.

import { createHtml, createNote, createSvg, formatCount, formatPercent, formatTime } from "./dom.js";

const TIME_TICK_SECONDS = [5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200];
/** The pointer's x coordinate in each chart's container, so that a redraw keeps the cursor. */
const pointerPositions = new WeakMap();

const getRemPixels = () => parseFloat(getComputedStyle(document.documentElement).fontSize);

const createLinearScale = (domainStart, domainEnd, rangeStart, rangeEnd) => (value) =>
  rangeStart + ((value - domainStart) / (domainEnd - domainStart)) * (rangeEnd - rangeStart);

/** Return about five round tick values, from 0 to at least `maxValue` and at least 1. */
function computeTicks(maxValue) {
  const axisMax = Math.max(maxValue, 1);
  const minStep = axisMax / 4;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= minStep);
  return Array.from({ length: Math.ceil(axisMax / step) + 1 }, (_, index) => index * step);
}

/** Return an SVG with a y axis and grid lines, its plot area, the y scale and an x label builder. */
function createAxes(container, heightInRem, ticks, formatTick, ariaLabel) {
  const rem = getRemPixels();
  const width = container.clientWidth;
  const height = heightInRem * rem;
  const area = { left: 2.9 * rem, right: width - 0.9 * rem, top: 0.9 * rem, bottom: height - 1.5 * rem };
  const scaleY = createLinearScale(0, ticks.at(-1), area.bottom, area.top);
  const chart = createSvg("svg", { width, height, role: "img", "aria-label": ariaLabel }, ticks.map((tick) => [
    createSvg("line", { class: "grid", x1: area.left, x2: area.right, y1: scaleY(tick), y2: scaleY(tick) }),
    createSvg("text", { x: area.left - 8, y: scaleY(tick) + 4, "text-anchor": "end" }, formatTick(tick)),
  ]));
  const createXLabel = (x, text) => createSvg("text", { x, y: height - 4, "text-anchor": "middle" }, text);
  return { chart, area, scaleY, createXLabel };
}

/** Return the runs of consecutive `points` that have a value for `key`. */
function splitAtGaps(points, key) {
  const runs = [[]];
  for (const point of points) {
    if (point[key] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

/**
 * Return a line chart of `points`, and its legend. Each of `lines` is {key, label, style}, and the
 * area under the first is filled. A point without a line's value interrupts it. `maxValue` fixes the
 * top of the y axis, and the x axis ends at `endTime`.
 */
export function createTimeChart(container, points, lines, options) {
  const { formatValue, formatTick = formatValue, maxValue, showsDrift, endTime } = options;
  const values = points.flatMap((point) => lines.map(({ key }) => point[key] ?? 0));
  const ticks = computeTicks(maxValue ?? Math.max(...values));
  const ariaLabel = `${lines.map((line) => line.label).join(", ")}, over time`;
  const { chart, area, scaleY, createXLabel } = createAxes(container, 12, ticks, formatTick, ariaLabel);
  const startTime = Math.min(points[0].time, endTime - 10);
  const scaleX = createLinearScale(startTime, endTime, area.left, area.right);

  const rem = getRemPixels();
  const maxTickCount = (area.right - area.left) / (5.5 * rem);
  const step = TIME_TICK_SECONDS.find((seconds) => (endTime - startTime) / seconds <= maxTickCount)
    ?? TIME_TICK_SECONDS.at(-1);
  for (let time = Math.ceil(startTime / step) * step; time <= endTime; time += step) {
    if (scaleX(time) < area.right - rem) chart.append(createXLabel(scaleX(time), formatTime(time, step < 60)));
  }

  const runs = lines.toReversed().flatMap((line) => splitAtGaps(points, line.key).map((run) => [line, run]));
  for (const [{ key, style }, linePoints] of runs) {
    const vertices = linePoints.map((point) => `${scaleX(point.time)},${scaleY(point[key])}`);
    if (key === lines[0].key) {
      const corners = [linePoints.at(-1), linePoints[0]].map(({ time }) => `${scaleX(time)},${area.bottom}`);
      chart.append(createSvg("polygon", { class: `area ${style}`, points: [...vertices, ...corners].join(" ") }));
    }
    // The first vertex is repeated, so that a line with one point is drawn as a dot.
    chart.append(createSvg("polyline", { class: `line ${style}`, points: [vertices[0], ...vertices].join(" ") }));
  }

  const createVerticalLine = (style, { time }) =>
    createSvg("line", { class: style, x1: scaleX(time), x2: scaleX(time), y1: area.top, y2: area.bottom });
  const driftPoints = showsDrift ? points.filter((point) => point.drift) : [];
  chart.append(...driftPoints.map((point) => createVerticalLine("drift marker", point)));

  const cursor = createSvg("g");
  const legend = createHtml("p", { class: "legend" });

  /** Show the values of the point nearest to `pointerX`, or of the last point if that is null. */
  function updateCursor(pointerX) {
    pointerPositions.set(container, pointerX);
    const isHovered = pointerX != null;
    const getDistance = ({ time }) => Math.abs(scaleX(time) - pointerX);
    const point = isHovered
      ? points.reduce((nearest, other) => (getDistance(nearest) < getDistance(other) ? nearest : other))
      : points.at(-1);
    cursor.replaceChildren(...(isHovered ? [createVerticalLine("cursor", point)] : []));
    legend.replaceChildren(
      ...lines.map(({ key, label, style }) => createHtml("span", { class: style },
        label, " ", createHtml("b", {}, point[key] == null ? "–" : formatValue(point[key])))),
      ...(driftPoints.length ? [createHtml("span", { class: "drift" }, "drift")] : []),
      createHtml("time", {}, `at ${formatTime(point.time)}`),
    );
  }

  container.onpointermove = (event) => updateCursor(event.clientX - container.getBoundingClientRect().left);
  container.onpointerleave = () => updateCursor(null);
  updateCursor(pointerPositions.get(container));
  chart.append(cursor);
  return [chart, legend];
}

/** Return a plot of accuracy against confidence, and its caption. A dot's area is its label count. */
export function createCalibrationChart(container, bins) {
  const rem = getRemPixels();
  const ticks = computeTicks(1);
  const formatTick = (fraction) => formatPercent(fraction, 0);
  const { chart, area, scaleY, createXLabel } =
    createAxes(container, 14, ticks, formatTick, "Accuracy against confidence");
  const scaleX = createLinearScale(0, 1, area.left, area.right - 0.3 * rem);
  const maxLabelCount = Math.max(...bins.map((bin) => bin.labels));

  function createDot({ labels, confidence, accuracy }) {
    const radius = rem * (0.18 + 0.55 * Math.sqrt(labels / maxLabelCount));
    const title = `${formatCount(labels, "label")}: confidence ${formatPercent(confidence)}, `
      + `accuracy ${formatPercent(accuracy)}`;
    return createSvg("circle", { class: "dot", cx: scaleX(confidence), cy: scaleY(accuracy), r: radius },
      createSvg("title", {}, title));
  }

  chart.append(
    ...ticks.map((tick) => createXLabel(scaleX(tick), formatTick(tick))),
    createSvg("line", { class: "line gray dashed", x1: scaleX(0), y1: scaleY(0), x2: scaleX(1), y2: scaleY(1) }),
    ...bins.map(createDot),
  );
  return [chart, createNote("Accuracy (vertical) against confidence (horizontal)")];
}
