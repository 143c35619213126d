// The list of queues, and one queue's jobs and dead letters.

import { call, get, rated, sample, samples, withQuery } from "./api.js";
import { chart } from "./chart.js";
import { ask, button, empty, fill, go, h, heading, link, path, search, stat, table, toast } from "./dom.js";
import { count, duration, oneLine, rate } from "./format.js";
import { gapRow, recordHeads, recordRow } from "./records.js";

export function queues() {
  const list = h("section.card");
  const box = search("Find a queue", draw);
  let found = [], now;
  function cellsOf({ topic, group }) {
    const q = now?.queues.get(`${topic}/${group}`);
    const dead = h(q?.dead ? "b.warn" : "span", count(q?.dead));
    return [link(path`/queues/${topic}/${group}`, group), topic, count(q?.ready), duration(q?.ready ? q.oldest_ready_seconds : null), count(q?.in_flight), count(q?.delayed), dead, rate(q?.acked_per_second)];
  }
  function draw() {
    const none = found.length ? "No queue has that in its name." : "There are no queues yet. One appears when a worker first takes a job.";
    const heads = ["Queue", "Topic", "#Ready", "#Oldest", "#In flight", "#Delayed", "#Dead", "#Done/s"];
    fill(list, table(heads, found.filter((q) => box.matches(`${q.topic} ${q.group}`)), cellsOf, none));
  }
  async function update() {
    [{ queues: found }, now] = await Promise.all([get("/v1/queues"), sample()]);
    draw();
  }
  return { content: [heading("Queues", null, box.input), list], update };
}

export function queue(signal, topic, group) {
  const url = path`/v1/queues/${topic}/${group}`;
  const top = h("div.stack"), list = h("div"), end = h("div");
  const isExact = new URLSearchParams(location.search).has("exact");
  let listedDead = null;

  function confirm(title, text, verb, act, isDestructive) {
    return () => ask({ title, content: h("p", text), verb, act, isDestructive });
  }
  async function redrive(offset) {
    const done = await call("POST", `${url}/redrive`, { offset });
    toast(`Redrove ${count(done.count)} ${done.count === 1 ? "job" : "jobs"}`);
    await loadLetters();
  }
  const purge = async () => toast(`Dropped ${count((await call("POST", `${url}/purge`)).count)} jobs`);
  const remove = () => call("DELETE", url).then(() => go("/queues"));

  function letterRow(record) {
    const header = (name) => oneLine(record.headers.findLast(([each]) => each === `tailrace-${name}`)[1]);
    const error = h("span", h("span.bad", header("error") || "no error was given"), h("span.soft", ` · attempt ${header("attempts")} · ${oneLine(record.value)}`));
    return recordRow(record, () => button("Redrive this one", confirm("Redrive this dead letter?", "It runs again, with no attempt used.", "Redrive", () => redrive(record.offset))), error, `${header("partition")} / ${header("offset")}`);
  }
  async function loadLetters(from) {
    const page = await get(withQuery(`${url}/dead`, { from, limit: 50, pretty: true }));
    if (!from) list.replaceChildren();
    list.append(...page.gaps.map(gapRow), ...page.records.map(letterRow));
    const more = button("Show more", () => loadLetters(page.next).catch((error) => toast(error.message)));
    end.replaceChildren(page.more ? empty(more) : list.children.length ? "" : empty("There are no dead letters."));
  }

  async function update() {
    const [q, now] = await Promise.all([get(isExact ? url : `${url}/summary`), sample()]);
    const of = (name) => (s) => s.queues.get(`${topic}/${group}`)?.[name];
    const oldest = duration(q.oldest_ready_ms == null ? null : q.oldest_ready_ms / 1000);
    fill(
      top,
      h("p.note", "Its jobs are the records of ", link(path`/topics/${topic}`, topic), q.order_by_key ? ", in order for each key." : "."),
      h("div.stats", stat("Ready", count(q.ready)), stat("Oldest ready", oldest), stat("In flight", count(q.in_flight)), stat("Delayed", count(q.delayed)), stat("Dead letters", count(q.dead), q.dead ? "warn" : "plain")),
      q.report_age_ms != null && h("p.note", `The jobs are estimated from the workers' reports of about ${duration(Math.max(1, Math.round(q.report_age_ms / 1000)))} ago, which leave out any partition that is still loading. `, link(path`/queues/${topic}/${group}?exact`, "Count exactly")),
      now && h("div.grid", chart("Depth", samples, { ready: of("ready"), delayed: of("delayed") }, count), chart("Jobs a second", rated(), { done: of("acked_per_second"), retried: of("retried_per_second") }, rate)),
    );
    redriveAll.disabled = !q.dead;
    // The list stays as it is while somebody is reading it.
    if (q.dead !== listedDead && !list.querySelector("[open], :focus") && list.children.length <= 50) {
      listedDead = q.dead;
      await loadLetters().catch((error) => fill(end, empty(error.message)));
    }
  }

  const redriveAll = button("Redrive all", confirm("Redrive all dead letters?", "They run again, with no attempt used.", "Redrive", () => redrive()), "primary");
  const actions = [
    button("Purge", confirm(`Purge ${group}?`, "Its ready and delayed jobs are dropped, and never run.", "Purge", purge, true), "danger"),
    button("Delete", confirm(`Delete ${group}?`, "Its unsettled jobs never run. The records and the dead letters stay.", "Delete", remove, true), "danger"),
  ];
  const letters = h("section.card", h("div.row.title", h("h2", "Dead letters"), h("span.soft", "Open one to redrive it alone."), redriveAll), recordHeads("Last error and value", "Sent"), list, end);
  return { content: [heading(group, "Queues", actions), top, letters], update };
}
