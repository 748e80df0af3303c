// A reservation's future on a logarithmic axis, so that the next hour and the next quarter both show.
import { h, small } from "./parts.js";

const HOUR = 3600e3, HORIZON_HOURS = 24 * 120;
const TICKS = [[0, "now"], [3, "3 h"], [24, "1 day"], [168, "1 week"], [720, "1 month"]];

const hoursTo = (time) => (Date.parse(time) - Date.now()) / HOUR;
const at = (hours) => (100 * Math.log1p(Math.min(Math.max(hours, 0), HORIZON_HOURS))) / Math.log1p(HORIZON_HOURS);

function within(time) {
  const hours = hoursTo(time);
  return hours < 2 ? `${Math.ceil(hours * 60)} min` : hours < 48 ? `${Math.round(hours)} h` : `${Math.round(hours / 24)} days`;
}

function caption({ startTime, drainTime, endTime }) {
  if (endTime && hoursTo(endTime) <= 0) return "Ended";
  if (startTime && hoursTo(startTime) > 0) return `Starts in ${within(startTime)}`;
  if (drainTime && endTime && hoursTo(drainTime) <= 0) return `Draining, ends in ${within(endTime)}`;
  return drainTime ? `Work leaves in ${within(drainTime)}` : endTime ? `Ends in ${within(endTime)}` : "No end date";
}

export const axis = () => h("div", { class: "axis" }, TICKS.map(([hours, text]) => h("span", { style: { left: `${at(hours)}%` } }, text)));

export function timeline(reservation) {
  const { startTime, drainTime, endTime, nowhereToGo } = reservation;
  const start = startTime ? at(hoursTo(startTime)) : 0, end = endTime ? at(hoursTo(endTime)) : 100;
  const span = (name, from, title) => h("span", { class: name, title, style: { right: `${100 - end}%`, width: `${end - from}%` } });
  const track = h(
    "div",
    { class: "track" },
    TICKS.map(([hours]) => h("i", { style: { left: `${at(hours)}%` } })),
    end > 0 && span(start ? "term later" : "term", start, `${startTime ?? "Now"} to ${endTime ?? "no end"}`),
    end > 0 && drainTime && span("drain", at(hoursTo(drainTime)), `Its drain window opens at ${drainTime}`),
  );
  return [track, small(caption(reservation), nowhereToGo && h("b", { class: "alarm" }, ", with nowhere to go"))];
}
