// What the pages are made of. Data enters the document only as text nodes and attribute values.
const FIRST_ROWS = 8, MORE_ROWS = 100;

export const choices = { filter: "", rows: new Map(), open: new Set(), onChange() {} };

/** Makes an element. Children that are false or empty are left out. */
export function h(tag, { style, onclick, ...attributes }, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  Object.assign(element.style, style);
  if (onclick) element.addEventListener("click", onclick);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, amountOf) => items.reduce((total, item) => total + (amountOf(item) ?? 0), 0);
/** `month` is the month's cost of what may end within it. */
export const monthly = (hourly, month) => dollars(month ?? hourly * 730, 0);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const small = (...text) => h("div", { class: "small" }, ...text);
export const named = (name, ...below) => [h("div", { class: "name" }, name), below.some(Boolean) && small(joined(...below))];

export function dollars(amount, digits = 2) {
  const format = { style: "currency", currency: "USD", minimumFractionDigits: digits, maximumFractionDigits: digits };
  return amount === null ? "unknown" : amount.toLocaleString("en-US", format);
}

export function figure(label, value, unit, note, tone = "") {
  const shown = h("div", { class: "value" }, value, unit && h("span", {}, ` ${unit}`));
  return h("div", { class: `figure ${tone}` }, h("h2", {}, label), shown, small(note));
}

export function cost(label, hourly, unpriced, tone, month) {
  if (unpriced && !hourly) return figure(label, "unknown", "", `${unpriced} with no price`, tone);
  return figure(label, dollars(hourly), "an hour", joined(`${monthly(hourly, month)} a month`, unpriced && `without ${unpriced} with no price`), tone);
}

/** Each part is a class, an amount and a label. */
export function bar(parts) {
  const shown = parts.filter(([, amount]) => amount > 0);
  const part = ([name, amount, title]) => h("span", { class: name, title, style: { flexGrow: amount } });
  return h("div", { class: "bar", role: "img", "aria-label": shown.map(([, , label]) => label).join(", ") }, shown.map(part));
}

export const legend = (entries) => h("div", { class: "legend" }, entries.map(([name, text]) => h("span", {}, h("i", { class: name }), text)));

export function button(key, attributes, change, ...text) {
  const onclick = () => {
    change();
    choices.onChange();
  };
  return h("button", { "data-key": key, onclick, ...attributes }, ...text);
}

/** A table of the items that pass the filter. Each column is a class and a heading; `rows` gives an item's rows. */
export function section({ title, aside, columns, items, words, rows, empty }) {
  const passing = items.filter((item) => words(item).join(" ").toLowerCase().includes(choices.filter));
  const limit = choices.rows.get(title) ?? FIRST_ROWS, hidden = passing.length - limit;
  const row = (cells, position) => h("tr", { class: position ? "detail" : "" }, cells.map((cell, column) => h("td", { class: columns[column][0] }, cell)));
  const head = h("thead", {}, h("tr", {}, columns.map(([name, text]) => h("th", { class: name, scope: "col" }, text))));
  const table = h("table", {}, head, h("tbody", {}, passing.slice(0, limit).flatMap((item) => rows(item).map(row))));
  const total = passing.length < items.length ? `${count(passing.length)} of ${count(items.length)}` : count(items.length);
  const more = () => choices.rows.set(title, limit + MORE_ROWS);
  return h(
    "section",
    { "aria-label": title },
    h("div", { class: "title" }, h("h2", {}, title, h("span", {}, ` ${total}`)), aside),
    passing.length ? h("div", { class: "scroll" }, table) : h("p", { class: "small" }, items.length ? "Nothing passes the filter." : empty),
    hidden > 0 && button(`more ${title}`, { class: "more" }, more, `Show ${count(Math.min(hidden, MORE_ROWS))} more`),
  );
}

export function notes(title, lines) {
  return lines?.length && section({ title, columns: [["", ""]], items: lines, words: (line) => [line], rows: (line) => [[line]] });
}
