// The page for a running fleet, or for a plan.
import { bar, button, choices, cost, count, dollars, figure, h, joined, legend, named, notes, plural, section, small, sum } from "./parts.js";
import { axis, timeline } from "./timeline.js";

const CAPACITY_TYPES = ["reserved", "on-demand", "spot"], COLOURS = 6;
const descending = (items, ...ranks) => items.toSorted((a, b) => ranks.reduce((order, rank) => order || rank(b) - rank(a), 0));
const mix = (types) => CAPACITY_TYPES.filter((each) => types[each]).map((each) => [each, types[each], `${count(types[each])} ${each}`]);
const said = (parts) => parts.filter((each) => each[1] > 0).map((each) => each[2]).join(", ");
const rent = (of) => (of.unpricedNodes && !of.hourlyCost ? "unknown" : of.hourlyCost ? dollars(of.hourlyCost) : "–");

function figures(page) {
  const used = sum(page.reservations, (each) => each.usedGpus), idle = sum(page.reservations, (each) => each.idleGpus);
  const isIdle = page.idleHourlyCost || page.unpricedReservations, isPlan = page.kind === "plan";
  const short = page.models.filter((each) => each.ready < each.replicas).length;
  return h(
    "div",
    { class: "figures" },
    cost(isPlan ? "Left idle" : "Idle now", page.idleHourlyCost, page.unpricedReservations && plural(page.unpricedReservations, "reservation"), isIdle ? "warm" : ""),
    cost("On-demand and spot", page.onDemandHourlyCost + page.spotHourlyCost, page.unpricedNodes && plural(page.unpricedNodes, "node")),
    figure("Reserved GPUs in use", used + idle ? `${Math.floor((100 * used) / (used + idle))}%` : "–", "", `${count(used)} of ${count(used + idle)}`),
    figure(isPlan ? "Replicas placed" : "Replicas serving", count(sum(page.models, (each) => each.ready)), `of ${count(sum(page.models, (each) => each.replicas))}`,
      short ? `${plural(short, "model")} short` : plural(page.models.length, "model")),
  );
}

function reservationRow(each) {
  const others = each.note ? 0 : Math.max(0, (each.total ?? 0) - each.usedSlots - each.emptySlots);
  const [used, idle, unit] = each.usedGpus + each.idleGpus ? [each.usedGpus, each.idleGpus, "GPU"] : [each.usedSlots, each.emptySlots, "slot"];
  const parts = [["reserved", each.usedNodes, `${plural(used, unit)} used`], ["idle", each.idleNodes, `${count(idle)} idle`], ["others", others, `${plural(others, "slot")} held by others`]];
  const beside = each.emptySlots && each.onDemandNodesOfItsType && `beside ${plural(each.onDemandNodesOfItsType, "rented node")}`;
  return [
    named(each.name, [each.total, each.instanceType].filter(Boolean).join(" × "), each.zone),
    [bar(parts), small(joined(said(parts), each.note))],
    timeline(each),
    each.idleNodes ? [h("b", { class: "warm" }, dollars(each.idleHourlyCost)), beside && small(beside)] : "–",
  ];
}

function clusters(page) {
  const largest = descending(page.namespaces, (each) => each.reservedGpus + each.rentedGpus).map((each) => each.name);
  const coloured = largest.slice(0, COLOURS).toSorted();
  const colour = (name) => (coloured.includes(name) ? `user-${coloured.indexOf(name)}` : "others");
  const gpus = (of) => {
    const users = Object.entries(of.users).map(([name, held]) => [colour(name), held, `${count(held)} ${name}`]);
    const free = of.gpus - sum(users, (each) => each[1]);
    return [bar([...users, ["free", free, `${count(free)} free`]]), small(joined(plural(of.gpus, "GPU"), said(users.slice(0, 3)) + (users[3] ? ", …" : ""), free > 0 && `${count(free)} free`))];
  };
  const groupRow = (each) => [
    named(each.pool, each.instanceType, each.zone),
    gpus(each),
    named(plural(each.nodes, "node"), each.reservation || each.capacityType),
    rent(each),
  ];
  const rows = (each) => {
    const isOpen = choices.open.has(each.name), toggle = () => choices.open[isOpen ? "delete" : "add"](each.name);
    const name = button(`cluster ${each.name}`, { class: "name", "aria-expanded": String(isOpen) }, toggle, each.name);
    const state = small(each.region, each.ready === false && h("b", { class: "alarm" }, " not ready"));
    const nodes = [bar(mix(each.capacityTypes)), small(joined(plural(each.nodes, "node"), said(mix(each.capacityTypes))))];
    return [[[name, state], gpus(each), nodes, rent(each)], ...(isOpen ? each.groups.map(groupRow) : [])];
  };
  return section({
    title: "Clusters",
    aside: legend([...coloured.map((each) => [colour(each), each]), ...(largest[COLOURS] ? [["others", "other namespaces"]] : [])]),
    columns: [["first", "Cluster"], ["second", "GPUs by namespace"], ["", "Nodes"], ["money", "Rented, per hour"]],
    items: descending(page.clusters, (each) => each.ready === false, (each) => each.hourlyCost, (each) => each.gpus),
    words: (each) => [each.name, each.region, ...Object.keys(each.users), ...each.groups.flatMap((e) => [e.pool, e.instanceType, e.zone, e.reservation])],
    rows,
    empty: "No cluster has a node.",
  });
}

function modelRow(each) {
  const on = Object.keys(each.clusters), missing = each.replicas - sum(Object.values(each.capacityTypes), (n) => n);
  const parts = [...mix(each.capacityTypes), ["free", missing, `${count(missing)} waiting`]];
  return [
    named(each.name, each.namespace),
    [bar(parts), small(said(parts))],
    [on.slice(0, 3).join(", ") + (on[3] ? ` and ${on.length - 3} more` : "") || "–", small(plural(each.gpus, "GPU"))],
    h(each.ready < each.replicas ? "b" : "span", { class: each.ready < each.replicas ? "alarm" : "" }, `${count(each.ready)} of ${count(each.replicas)}`),
  ];
}

export function fleetPage(page) {
  const title = (each) => [each.namespace, each.name].filter(Boolean).join("/");
  return [
    figures(page),
    section({
      title: "Reservations",
      aside: legend([["reserved", "used"], ["idle", "idle"], ["others", "held by others"], ["drain", "drain window"]]),
      columns: [["first", "Reservation"], ["second", "Fill"], ["", axis()], ["money", "Idle, per hour"]],
      items: descending(page.reservations, (each) => each.nowhereToGo, (each) => each.idleHourlyCost ?? 1e-9, (each) => -(Date.parse(each.endTime) || 9e15)),
      words: (each) => [each.name, each.instanceType, each.zone],
      rows: (each) => [reservationRow(each)],
      empty: "No reservation is known.",
    }),
    page.waiting.length && section({
      title: "Waiting",
      columns: [["first", "What"], ["", "Why"]],
      items: page.waiting,
      words: (each) => [each.kind, title(each), each.reason, each.message],
      rows: (each) => [[named(title(each), each.kind), [h("span", { class: "tag" }, each.reason), " ", each.message]]],
    }),
    clusters(page),
    section({
      title: "Models",
      aside: legend(CAPACITY_TYPES.map((each) => [each, each])),
      columns: [["first", "Model"], ["second", "Replicas by capacity"], ["", "Clusters"], ["money", page.kind === "plan" ? "Placed" : "Serving"]],
      items: descending(page.models, (each) => each.ready < each.replicas, (each) => each.gpus),
      words: (each) => [title(each), ...Object.keys(each.clusters)],
      rows: (each) => [modelRow(each)],
      empty: "No model is deployed.",
    }),
    notes("Warnings", page.warnings),
  ];
}
