// The overview: whether all is well, and what the broker is doing.

import { get, rated, sample } from "./api.js";
import { chart } from "./chart.js";
import { badge, card, empty, fill, h, heading, link, path, stat, table } from "./dom.js";
import { bytes, count, duration, rate, sum } from "./format.js";

const LOW_DISK_BYTES = 1024 ** 3;
const LAST_BOUND_SECONDS = 5;

function problemsOf(now, cluster) {
  const lost = [...(cluster?.lost.filter((each) => !each.acknowledged) ?? []), ...now.nodes.flatMap((n) => n.tiering?.lost ?? [])];
  const queues = [...now.queues.values()];
  return [
    lost.map((l) => `Offsets ${l.first_offset} to ${l.last_offset} of partition ${l.partition} of ${l.topic} are lost.`),
    cluster?.fence || [],
    cluster && !cluster.etcd_answers ? `etcd cannot be used: ${cluster.etcd_problem}` : [],
    (cluster?.nodes ?? []).filter((n) => n.state === "down" || n.slow).map((n) => `Node ${n.id} is ${n.slow ? "slow" : "down"}.`),
    cluster?.waiting ? `${count(cluster.waiting)} partitions cannot be written.` : [],
    cluster?.under_replicated ? `${count(cluster.under_replicated)} partitions lack copies.` : [],
    now.nodes.filter((n) => n.problem).map((n) => `Node ${n.id} does not answer: ${n.problem}`),
    now.nodes.filter((n) => n.info?.disk_free_bytes < LOW_DISK_BYTES).map((n) => `Only ${bytes(n.info.disk_free_bytes)} are free in ${n.info.data_directory}.`),
    now.nodes.flatMap((n) => n.tiering?.problems ?? []).map((each) => `Tiering: ${each}`),
    now.workers.filter((w) => w.state !== "running").map((w) => `Worker ${w.id}${cluster ? ` of node ${w.node}` : ""} is ${w.state}.`),
    [...now.topics.values()].filter((t) => t.problems).map((t) => h("span", link(path`/topics/${t.name}/partitions`, t.name), " has damage, a lost range or a blocked partition.")),
    now.groups.filter((g) => g.lag < 0).map((g) => h("span", link(path`/groups/${g.group}`, g.group), " has an offset past the end.")),
    queues.filter((q) => q.problems).map((q) => h("span", link(path`/queues/${q.topic}/${q.group}`, q.group), " cannot read, settle or bury some jobs.")),
  ].flat();
}

function verdict(now, { broker, cluster }) {
  const problems = problemsOf(now, cluster);
  const size = cluster ? `${cluster.nodes.length} nodes` : "one node";
  const about = h("span.soft", `Tailrace ${broker.version} · ${size} · ${count(broker.topics)} topics · ${count(broker.partitions)} partitions`);
  if (!problems.length) return h("section.card.verdict.good", h("b", "All is well"), about);
  return h("section.card.verdict.bad", h("b", "This needs attention"), about, h("ul", problems.slice(0, 20).map((each) => h("li", each))));
}

const ofTopics = (name) => (s) => sum([...s.topics.values()], (t) => t[name]);
const ofQueues = (name) => (s) => sum([...s.queues.values()], (q) => q[name]);
/** A worker that has acked, and has no p99, is past the histogram's last bound. JSON has no infinity. */
const ackP99 = (w) => w.ack_p99_seconds ?? (w.acks_per_second ? LAST_BOUND_SECONDS + 0.01 : null);
const latency = (seconds) => (seconds > LAST_BOUND_SECONDS ? `over ${duration(LAST_BOUND_SECONDS)}` : duration(seconds));
const slowest = (of) => (s) => Math.max(0, ...s.workers.map((w) => of(w) ?? 0)) || null;
const lagOf = (s) => sum(s.groups, (g) => Math.max(0, g.lag));

function stats(now) {
  const tiers = now.nodes.flatMap((n) => n.tiering ?? []);
  const infos = now.nodes.flatMap((n) => n.info ?? []);
  const ofNodes = (name) => (infos.length && infos.every((each) => each[name] != null) ? sum(infos, (each) => each[name]) : null);
  const dead = ofQueues("dead")(now);
  return h(
    "div.stats",
    stat("Consumer lag", count(lagOf(now))),
    stat("Jobs ready", count(ofQueues("ready")(now))),
    stat("Dead letters", count(dead), dead ? "warn" : "plain"),
    stat("Logs on disk", bytes(ofNodes("log_bytes"))),
    stat("Disk free", bytes(ofNodes("disk_free_bytes"))),
    stat("Tiering backlog", tiers.length ? bytes(sum(tiers, (t) => t.backlog_bytes)) : "off"),
  );
}

function tables(now, cluster) {
  const state = (text, isWell) => badge(text, isWell ? "good" : "bad");
  const clients = now.nodes.flatMap((n) => n.clients).sort((a, b) => b.requests - a.requests);
  const workerCells = (w) => [cluster ? `${w.node} / ${w.id}` : w.id, state(w.state, w.state === "running"), `${Math.round(100 * w.cpu_share)}%`, rate(w.acks_per_second), latency(ackP99(w)), w.restarts];
  const nodeCells = (n) => [n.id, n.url, state(n.state, n.state === "up"), n.rack || "–", count(n.sequencers), count(n.copies), bytes(n.room_bytes)];
  const clientCells = (c) => [c.client_id || c.peer || "–", c.name || "–", c.path, count(c.requests), bytes(c.bytes_in), bytes(c.bytes_out)];
  return [
    cluster && card("Nodes", table(["Node", "Address", "State", "Rack", "#Leads", "#Copies", "#Room"], cluster.nodes, nodeCells)),
    card("Workers", table(["Worker", "State", "#CPU", "#Acks/s", "#Ack p99", "#Restarts"], now.workers, workerCells, "No worker has reported yet.")),
    card(`Clients (${clients.length})`, table(["Client", "Key", "Path", "#Requests", "#In", "#Out"], clients, clientCells, "Nobody is connected.")),
  ];
}

export function overview() {
  const body = h("div.stack");
  async function update() {
    const now = await sample();
    if (!now) return fill(body, card(null, empty("This login lacks the right to monitor the broker. Its topics, groups and queues are in the other sections.")));
    const about = await get("/v1/cluster");
    const charts = h(
      "div.grid",
      chart("Records a second", rated(), { in: ofTopics("records_in_per_second") }, rate),
      chart("Bytes a second", rated(), { in: ofTopics("bytes_in_per_second"), out: ofTopics("bytes_out_per_second") }, bytes),
      chart("Latency, p99", rated(), { ack: slowest(ackP99), sync: slowest((w) => w.sync_p99_seconds) }, latency),
    );
    fill(body, verdict(now, about), stats(now), charts, tables(now, about.cluster));
  }
  return { content: [heading("Overview"), body], update };
}
