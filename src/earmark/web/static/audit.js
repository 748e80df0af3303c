// The page for an audit.
import { cost, count, dollars, figure, h, monthly, named, notes, plural, section, small, sum } from "./parts.js";

const KINDS = new Map([["IdleBesideOnDemand", "Paid for twice"], ["Idle", "Idle"], ["Ending", "Ending"]]), NAMED = 4;

function findingRow(each) {
  const names = each.instances.slice(0, NAMED).map(({ id, name }) => (id === name ? id : `${id} (${name})`));
  const more = each.instances[NAMED] ? ` and ${count(each.instances.length - NAMED)} more` : "";
  const price = [h("b", { class: "warm" }, dollars(each.hourlyCost)), each.hourlyCost !== null && small(`${monthly(each.hourlyCost)} a month`)];
  return [
    named(each.reservation, `${count(each.slots)} × ${each.instanceType}`, each.zone),
    [h("div", {}, h("span", { class: "tag" }, KINDS.get(each.kind) ?? each.kind), " ", each.why), small(names.join(", ") + more)],
    each.cure,
    each.kind === "Ending" ? "–" : price,
  ];
}

export function auditPage(page) {
  const of = (kind) => page.findings.filter((each) => each.kind === kind), twice = of("IdleBesideOnDemand");
  const unpriced = (slots) => slots && plural(slots, "slot");
  return [
    h(
      "div",
      { class: "figures" },
      cost("Idle", page.hourlyCost, unpriced(page.unpricedSlots), page.idleSlots ? "warm" : ""),
      cost("Of that, beside on-demand", sum(twice, (each) => each.hourlyCost), unpriced(sum(twice, (e) => (e.hourlyCost === null) * e.slots))),
      figure("Idle slots", count(page.idleSlots), "", `in ${plural(page.activeReservations, "active reservation")}`),
      figure("Ending soon", count(of("Ending").length), "", `under ${plural(sum(of("Ending"), (each) => each.slots), "running machine")}`),
    ),
    section({
      title: "Findings",
      columns: [["first", "Reservation"], ["", "Cause"], ["second", "Cure"], ["money", "Per hour"]],
      items: page.findings,
      words: (each) => [each.reservation, each.instanceType, each.zone, each.cause, ...each.instances.flatMap(Object.values)],
      rows: (each) => [findingRow(each)],
      empty: "No slot is idle, and nothing is about to end.",
    }),
    notes("Not seen", page.unseen),
  ];
}
