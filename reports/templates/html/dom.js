// Text only ever enters the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const SIGNS = { pass: "✓", warn: "!", fail: "✗", unknown: "?", skip: "–" };
const PAGE = 50;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const badge = (status) => html("span", { class: `badge ${status}` }, status);
const quiet = (...children) => html("span", { class: "quiet" }, children);
const prose = (text) => text.split("`").map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));
const brief = (number) => String(Number(number.toPrecision(3)));

function table(headings, body, attributes = {}) {
  const head = html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)));
  return html("table", attributes, html("thead", {}, head), body);
}

// Adds a page of rows to `body`, and returns a button that adds the next.
function paged(body, items, draw) {
  let shown = 0;
  const more = html("button", { class: "link more", click: showPage });
  function showPage() {
    body.append(...items.slice(shown, (shown += PAGE)).map(draw));
    more.textContent = `Show more (${items.length - shown} left)`;
    more.hidden = shown >= items.length;
  }
  showPage();
  return more;
}

function reveal(id, ...children) {
  fill(byId(id), {}, children).hidden = false;
}
