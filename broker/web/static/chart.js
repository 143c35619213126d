// A line chart of the last two minutes.

import { h } from "./dom.js";

export const SPAN_MS = 120_000;
const GAP_MS = 5000;

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Splits a line where samples are missing, so that nothing is drawn through an outage. */
function stretches(line) {
  const found = [];
  line.forEach((point, n) => (n && point[0] - line[n - 1][0] <= GAP_MS ? found.at(-1).push(point) : found.push([point])));
  return found;
}

/** Each of `series` takes a sample, and returns its value or null. */
export function chart(title, samples, series, format) {
  const now = samples.at(-1)?.at ?? 0;
  const span = Math.max(10_000, now - (samples[0]?.at ?? 0));
  const lines = Object.values(series).map((of) => samples.map((s) => [s.at, of(s)]).filter(([, y]) => y != null));
  const highest = Math.max(0, ...lines.flat().map(([, y]) => y));
  const shapes = lines.flatMap((whole, n) => stretches(whole).map((line) => {
    const points = line.map(([at, y]) => [100 - (100 * (now - at)) / span, 99 - (94 * Math.max(0, y)) / (highest || 1)]);
    const area = [[points[0][0], 100], ...points, [points.at(-1)[0], 100]];
    return svg("g", { class: `series-${n}` }, svg("polygon", { points: area.join(" ") }), svg("polyline", { points: points.join(" ") }));
  }));
  const rules = [5, 52, 99].map((y) => svg("line", { x1: 0, x2: 100, y1: y, y2: y }));
  const latest = Object.entries(series).map(([name, of], n) => h(`b.series-${n}`, `${name} ${format(samples.length ? of(samples.at(-1)) : null)}`));
  return h(
    "section.card.chart",
    h("div.row.title", h("h2", title), latest),
    h("div.scale", `peak ${format(highest)}`),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title }, ...rules, ...shapes),
    h("div.scale", h("span", `${Math.round(span / 1000)} s ago`), h("span", "now")),
  );
}
