// Calls to the API, and the banner for a broker that is away.

import { SPAN_MS } from "./chart.js";

export class ApiError extends Error {
  constructor({ code, message }, status) {
    super(message);
    Object.assign(this, { code, isAway: status === 503 });
  }
}

export function showAway(reason) {
  const banner = document.getElementById("away");
  banner.hidden = !reason;
  banner.textContent = reason ? `The broker is away, so this page may be out of date. It keeps trying. (${reason})` : "";
}

export function withQuery(path, query) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return given.size ? `${path}?${given}` : path;
}

export async function call(method, path, body, type = "application/json") {
  let response, answer;
  try {
    // A page that was opened with a password in its URL may not fetch by a relative one.
    response = await fetch(location.origin + path, { method, body: body && JSON.stringify(body), headers: { "content-type": type } });
    answer = await response.json();
  } catch {
    throw new ApiError({ code: "unavailable", message: "its HTTP server does not answer" }, 503);
  }
  if (!response.ok) throw new ApiError(answer, response.status);
  return answer;
}

export const get = (path) => call("GET", path);

/** The activity of the last minutes, summed over the nodes. It outlasts a change of view. */
export const samples = [];

function merge(items, keyOf) {
  const merged = new Map();
  for (const item of items) {
    const known = merged.get(keyOf(item)) ?? {};
    for (const [name, value] of Object.entries(item)) {
      const isAge = name === "oldest_ready_seconds";
      known[name] = typeof value !== "number" ? value : isAge ? Math.max(known[name] ?? 0, value) : (known[name] ?? 0) + value;
    }
    merged.set(keyOf(item), known);
  }
  return merged;
}

/** The samples whose rates are known. */
export const rated = () => samples.filter((each) => each.hasRates);

/** Returns null for a login without the right to monitor. */
export async function sample() {
  let nodes;
  try {
    ({ nodes } = await get("/v1/cluster/activity"));
  } catch (error) {
    if (error.code === "not_authorized") return null;
    throw error;
  }
  const all = (of) => nodes.flatMap((node) => (node.activity ? of(node.activity, node) : []));
  const latest = {
    at: Date.now(),
    hasRates: nodes.every((node) => node.problem || node.has_rates),
    nodes,
    topics: merge(all((a) => Object.entries(a.topics).map(([name, each]) => ({ name, ...each }))), (t) => t.name),
    queues: merge(all((a) => a.queues), (q) => `${q.topic}/${q.group}`),
    groups: all((a) => a.groups),
    workers: all((a, node) => a.workers.map((each, id) => ({ node: node.id, id, ...each }))),
  };
  samples.push(latest);
  while (latest.at - samples[0].at > SPAN_MS) samples.shift();
  return latest;
}
