// Builds nodes and words numbers. A string only ever becomes a text node.

const byId = (id) => document.getElementById(id);

function html(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function grow(node, share) {
  node.style.flexGrow = share;
  return node;
}

// Screen readers announce every write to a live region, so an unchanged text is left alone.
function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

const whole = (value) => Math.round(value).toLocaleString("en");
const short = (value) => (value < 10 ? String(+value.toFixed(1)) : whole(value));
const percent = (share) => `${short(100 * share)}%`;
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const duration = (seconds) => (seconds < 1 ? `${short(seconds * 1000)} ms` : `${short(seconds)} s`);
const clock = (seconds) => new Date(Date.now() - (now() - seconds) * 1000).toLocaleTimeString();
const now = () => performance.now() / 1000;

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${short(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
