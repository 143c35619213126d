// Browsing, following, downloading and sending records.

import { call, get, withQuery } from "./api.js";
import { ask, badge, button, empty, field, fill, go, h, path, table, toast } from "./dom.js";
import { count, hexDump, oneLine, time } from "./format.js";

const PAGE_RECORDS = 50, MOST_LIVE = 500, MOST_PARTITIONS = 64, MOST_CHARACTERS = 65_536, LIVE_MS = 200;

function valueOf({ value, pretty }) {
  if (value === null) return ["tombstone", "null"];
  if (pretty) return [pretty.format, pretty.text];
  return typeof value === "string" ? ["text", value] : ["binary", hexDump(atob(value.base64.slice(0, MOST_CHARACTERS / 4)))];
}

function download(name, found) {
  const lines = found.map(({ pretty, ...record }) => `${JSON.stringify(record)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
  h("a", { href, download: `${name}.ndjson` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

async function store(topic, record, partition, then) {
  const stored = await call("POST", withQuery(path`/v1/topics/${topic}/records`, { partition }), record, "application/x-ndjson");
  toast(`Stored at offset ${stored.offset} of partition ${stored.partition}`);
  then?.();
}

export function sendDialog(topic, then) {
  const content = [field("Key", h("input", { name: "key", placeholder: "none" })), field("Value", h("textarea", { name: "value", rows: 7 }))];
  ask({ title: `Send a record to ${topic}`, content, verb: "Send", act: ({ key, value }) => store(topic, { key: key || null, value }, null, then) });
}

function resendDialog({ topic, partition, offset, key, value, headers }, then) {
  const content = h("p", `A copy of offset ${offset} is added to partition ${partition} of ${topic}, and its consumers get it again.`);
  ask({ title: "Resend this record?", content, verb: "Resend", act: () => store(topic, { key, value, headers }, partition, then) });
}

/** A record as a line that opens. `actions` returns its further buttons. */
export function recordRow(record, actions, last, place = `${record.partition} / ${record.offset}`) {
  function details() {
    const [format, text] = valueOf(record);
    const isCut = text.length > MOST_CHARACTERS;
    return h(
      "div.stack",
      h("div.row.title", h("div", badge(format), isCut && h("span.soft", " Only its start is shown. Download it for the rest.")), actions(), button("Download", () => download(`${record.topic}-${record.partition}-${record.offset}`, [record]))),
      h(`pre.${format}`, text.slice(0, MOST_CHARACTERS)),
      record.headers.length > 0 && table(["Header", "Value"], record.headers, ([name, value]) => [h("code", name), h("code", { title: oneLine(value) }, oneLine(value))]),
    );
  }
  const preview = record.pretty?.format === "msgpack" ? record.pretty.text.slice(0, 800).replace(/\s+/g, " ") : oneLine(record.value);
  const cells = [h("span.soft", time(record.timestamp_ms)), h("span", place), h("span", record.key === null ? h("span.soft", "no key") : oneLine(record.key)), last ?? (record.value === null ? h("span.soft", "tombstone") : h("span", preview))];
  const row = h("details.record", { ontoggle: () => row.children.length < 2 && row.append(details()) }, h("summary", cells));
  return row;
}

export const recordHeads = (last, first = "Time") => h("div.heads", [first, "Partition / offset", "Key", last].map((each) => h("span", each)));
export const gapRow = (gap) => h("div.gap.warn", `Offsets ${count(gap.first_offset)} to ${count(gap.last_offset)} of partition ${gap.partition} are ${gap.reason}.`);

function filters(name, asked) {
  const input = (label, key, placeholder) => field(label, h("input", { name: key, value: asked[key], placeholder }));
  const option = (value, text) => h("option", { value, selected: asked.order === value }, text);
  const apply = (live) => go(withQuery(path`/topics/${name}`, { ...Object.fromEntries(new FormData(form)), live }));
  const form = h(
    "form.row",
    { onsubmit: (event) => (event.preventDefault(), apply(asked.live)) },
    field("Order", h("select", { name: "order" }, option("newest", "Newest first"), option("oldest", "Oldest first"))),
    input("From an offset or a time", "from", "2030-01-31 12:00"),
    input("Partition", "partition", "all, 3 or 0-9"),
    input("Key", "key"),
    input("Value contains", "grep"),
    h("button", "Search"),
    h("button", { type: "button", "aria-pressed": String(Boolean(asked.live)), onclick: () => apply(asked.live ? null : 1) }, "Live"),
  );
  return form;
}

/** A time without a zone is the browser's. The API reads backwards from before an offset. */
function startOf(text, order) {
  if (/^\d+$/.test(text ?? "")) return order === "newest" ? String(BigInt(text) + 1n) : text;
  const date = new Date(/^\d{4}-\d\d-\d\d$/.test(text) ? `${text}T00:00` : text);
  return /^\d{4}-/.test(text) && !Number.isNaN(date.getTime()) ? date.toISOString() : text;
}

export function records(name, signal) {
  const asked = { order: "newest", ...Object.fromEntries(new URLSearchParams(location.search)) };
  const url = path`/v1/topics/${name}/records`;
  const query = { partition: asked.partition, key: asked.key, grep: asked.grep, pretty: true };
  const list = h("div"), note = h("p.note"), end = h("div");
  let found = [], hasBegun = false;
  const rowOf = (record) => recordRow(record, () => button("Resend", () => resendDialog(record, reload)));

  async function load(from, isFirst) {
    const page = await get(withQuery(url, { ...query, from, order: asked.order, limit: PAGE_RECORDS }));
    if (isFirst) [found, list.textContent] = [[], ""];
    found.push(...page.records);
    list.append(...page.gaps.map(gapRow), ...page.records.map(rowOf));
    const further = button(page.records.length < PAGE_RECORDS ? "Search further" : "Show more", () => load(page.next).catch((error) => toast(error.message)));
    const none = asked.key || asked.grep || asked.from ? "No record matches." : "There are no records here yet.";
    end.replaceChildren(page.more ? empty(further) : list.children.length ? "" : empty(none));
  }

  function follow() {
    const source = new EventSource(location.origin + withQuery(url, { ...query, from: "latest" }));
    let fresh = [], skipped = 0;
    const timer = setInterval(() => {
      skipped += Math.max(0, fresh.length - MOST_LIVE);
      const latest = fresh.slice(-MOST_LIVE).map((each) => JSON.parse(each)).reverse();
      [found, fresh] = [[...latest, ...found].slice(0, MOST_LIVE), []];
      list.prepend(...latest.map(rowOf));
      while (list.children.length > MOST_LIVE) list.lastChild.remove();
      if (list.children.length) end.replaceChildren(skipped ? empty(`${count(skipped)} records came too fast to be shown.`) : "");
    }, LIVE_MS);
    function stop() {
      source.close();
      clearInterval(timer);
    }
    source.onopen = () => list.children.length || fill(end, empty("Waiting for new records…"));
    source.onmessage = (event) => fresh.push(event.data);
    source.addEventListener("gap", (event) => list.prepend(gapRow(JSON.parse(event.data))));
    source.onerror = (event) => {
      if (!event.data && source.readyState !== EventSource.CLOSED) return; // The browser resumes it.
      stop();
      fill(end, empty(`The live view has ended${event.data ? `: ${JSON.parse(event.data).message}` : "."}`));
    };
    signal.addEventListener("abort", stop);
  }

  const reload = () => asked.live || load(startOf(asked.from, asked.order), true);

  async function update() {
    const { partition_count } = await get(path`/v1/topics/${name}?partition=0`);
    if (hasBegun || signal.aborted) return;
    if (!query.partition && partition_count > MOST_PARTITIONS) {
      query.partition = `0-${MOST_PARTITIONS - 1}`;
      note.textContent = `This shows partitions ${query.partition} of ${count(partition_count)}. Give a range to see others.`;
    }
    try {
      await (asked.live ? follow() : reload());
    } catch (error) {
      if (error.isAway) throw error;
      fill(end, empty(h("span.bad", error.message)));
    }
    hasBegun = true;
  }
  const top = h("div.row.title", note, button("Download these", () => download(name, found), "quiet"));
  return { content: [filters(name, asked), h("section.card", top, recordHeads("Value"), list, end)], update, reload };
}
