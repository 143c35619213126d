// The list of groups, and one group's members, lag and reset.

import { call, get, sample, samples, withQuery } from "./api.js";
import { chart } from "./chart.js";
import { ask, badge, button, card, field, fill, go, h, heading, link, path, search, stat, table, toast } from "./dom.js";
import { count, duration, sum } from "./format.js";

const PAGE_PARTITIONS = 100;

const lagCell = (lag) => (lag < 0 ? badge("past the end", "bad") : count(lag));
const totalLag = (rows) => sum(rows, (each) => Math.max(0, each.lag));

export function groups() {
  const list = h("section.card");
  const box = search("Find a group", draw);
  let found = [], now;
  function draw() {
    const byName = Map.groupBy(now?.groups ?? [], (each) => each.group);
    function cellsOf(name) {
      const rows = byName.get(name);
      const lag = rows && (rows.some((each) => each.lag < 0) ? -1 : totalLag(rows));
      return [link(path`/groups/${name}`, name), rows?.map((each) => each.topic).join(", ") ?? "–", count(rows?.[0].members), lagCell(lag)];
    }
    const none = found.length ? "No group has that in its name." : "There are no groups yet. One appears when a consumer joins it or commits.";
    fill(list, table(["Group", "Topics", "#Members", "#Lag"], found.filter(box.matches), cellsOf, none));
  }
  async function update() {
    [{ groups: found }, now] = await Promise.all([get("/v1/groups"), sample()]);
    draw();
  }
  return { content: [heading("Groups", null, box.input), list], update };
}

function resetDialog(name, then) {
  const preview = h("div");
  const content = [field("To earliest, latest, an offset, or a time such as 2030-01-31T12:00:00Z", h("input", { name: "to", value: "earliest", required: true })), preview];
  let previewed = null;
  async function act({ to }) {
    const isPreview = to !== previewed;
    const { offsets } = await call("POST", path`/v1/groups/${name}/reset`, { to, dry_run: isPreview });
    if (!isPreview) {
      toast(`Reset ${name}`);
      return then();
    }
    const { partitions } = await get(path`/v1/groups/${name}`);
    const before = new Map(partitions.map((p) => [`${p.topic}/${p.partition}`, p.committed_offset]));
    function cellsOf({ topic, partition, offset }) {
      const old = before.get(`${topic}/${partition}`);
      const change = old == null || old === offset ? "–" : offset < old ? `repeats ${count(old - offset)}` : h("span.warn", `skips ${count(offset - old)}`);
      return [topic, partition, count(old), count(offset), change];
    }
    const moves = offsets.map(({ topic, partition, offset }) => offset - (before.get(`${topic}/${partition}`) ?? offset));
    const [repeated, skipped] = [-1, 1].map((way) => count(sum(moves, (move) => Math.max(0, way * move))));
    const more = to === "latest" ? " It also skips what arrives until you reset." : "";
    fill(preview, h("p", `In all, it repeats ${repeated} and skips ${skipped}.${more}`), table(["Topic", "#Partition", "#Now", "#Then", "Effect"], offsets, cellsOf));
    [previewed, confirm.textContent] = [to, "Reset"];
    return false;
  }
  const { form, confirm } = ask({ title: `Reset ${name}`, content, verb: "Preview", act });
  form.addEventListener("input", () => {
    [previewed, confirm.textContent] = [null, "Preview"];
    fill(preview);
  });
}

function deleteDialog(name) {
  const act = () => call("DELETE", path`/v1/groups/${name}`).then(() => go("/groups"));
  ask({ title: `Delete ${name}?`, content: h("p", "Its offsets are removed. This cannot be undone."), verb: "Delete", isDestructive: true, act });
}

export function group(signal, name) {
  const body = h("div.stack");
  const first = Number(new URLSearchParams(location.search).get("first")) || 0;
  function lagIn({ groups: all }) {
    const rows = all.filter((each) => each.group === name);
    return rows.length ? totalLag(rows) : null;
  }
  async function update() {
    const [found, now] = await Promise.all([get(withQuery(path`/v1/groups/${name}/summary`, { first })), sample()]);
    const { partitions, partition_count: total, report_age_ms: age } = found;
    const pageAt = (start, text) => start >= 0 && start < total && link(path`/groups/${name}?first=${start}`, text);
    const extent = partitions.length < total && h("span.soft", partitions.length ? `${count(first + 1)} to ${count(first + partitions.length)} of ${count(total)}` : `${count(total)} in all`);
    const memberCells = (m) => [h("code", m.id), m.topics.join(", "), count(m.partition_count)];
    const partitionCells = (p) => [link(path`/topics/${p.topic}?partition=${p.partition}`, p.topic), p.partition, count(p.committed_offset), count(p.end_offset), lagCell(p.lag), h("code", p.member ?? "–")];
    fill(
      body,
      h("div.stats", stat("State", found.state, found.state === "stable" ? "good" : "plain"), stat("Members", count(found.members.length)), stat("Lag", count(found.lag))),
      age != null && h("p.note", `The total lag is as the workers reported it, about ${duration(Math.max(1, Math.round(age / 1000)))} ago. The offsets below are current.`),
      now && chart("Lag over time", samples, { records: lagIn }, count),
      card("Members", table(["Member", "Topics", "#Partitions"], found.members, memberCells, "The group has no members now.")),
      card(
        null,
        h("div.row.title", h("h2", "Offsets"), extent, pageAt(first - PAGE_PARTITIONS, "Earlier"), pageAt(first + PAGE_PARTITIONS, "Later")),
        table(["Topic", "#Partition", "#Committed", "#End", "#Lag", "Member"], partitions, partitionCells, total ? "The group has no partitions this far on." : "The group has committed nothing."),
      ),
    );
  }
  const actions = [button("Reset offsets", () => resetDialog(name, update)), button("Delete", () => deleteDialog(name), "danger")];
  return { content: [heading(name, "Groups", actions), body], update };
}
