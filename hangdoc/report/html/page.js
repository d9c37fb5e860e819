// Conveniences only: the page says everything without them. Text from the job is never read as markup.
"use strict";

function element(name, classes, ...content) {
  const made = document.createElement(name);
  made.className = classes;
  made.append(...content);
  return made;
}

function addCopyButton(box) {
  const button = element("button", "", "Copy");
  const code = box.querySelector("code");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  box.append(button);
}

// Parsed when it is first needed, so that a large job's page opens as fast as a small one's.
let parsed;
function job() {
  if (!parsed) {
    parsed = JSON.parse(document.getElementById("rank-data").textContent);
    parsed.ranks = parsed.hosts.flatMap(([host, start, ranks]) =>
      ranks.map(([id, pid, kind], index) => ({ id, pid, host, at: start + index, kind: parsed.kinds[kind] })),
    );
  }
  return parsed;
}

function describe({ id, pid, host, kind }) {
  const facts = [kind.place, host, pid && `PID ${pid}`, kind.step === null ? "" : `step ${kind.step}`];
  const line = element("p", "", element("span", `chip ${kind.colour}`, kind.label));
  line.append(element("b", "", /^\d+$/.test(id) ? `rank ${id}` : id), " ");
  if (kind.suspect) line.append(element("span", "flag", "suspect"), " ");
  line.append(kind.doing, " ", element("small", "", facts.filter(Boolean).join(" · ")), " ");
  if (kind.stack) line.append(Object.assign(element("a", "", "Its stack"), { href: kind.stack }));
  return line;
}

const MOST_LISTED = 16;
const cells = [...document.querySelectorAll("a.cell")];
const overview = document.querySelector(".overview");

function choose(ranks, otherwise = "") {
  const rest = ranks.length > MOST_LISTED ? `and ${ranks.length - MOST_LISTED} more` : ranks.length ? "" : otherwise;
  document.getElementById("found").replaceChildren(...ranks.slice(0, MOST_LISTED).map(describe), rest);
  const ids = new Set(ranks.map((rank) => rank.id));
  for (const cell of cells) cell.setAttribute("aria-current", ids.has(cell.dataset.rank));
  overview?.querySelector(".chosen")?.remove();
  if (overview && ranks.length) {
    const { columns, rows } = job();
    const pin = element("span", "pin grey chosen", ranks[0].id);
    pin.style.left = `${(100 * ((ranks[0].at % columns) + 0.5)) / columns}%`;
    pin.style.top = `${(100 * Math.floor(ranks[0].at / columns)) / rows}%`;
    overview.append(pin);
  }
}

function find(text) {
  const wanted = text.trim().replace(/^rank\s*(?=\d)/i, "");
  const tests = [(rank) => rank.id === wanted, (rank) => rank.host === wanted];
  // A number is a rank. Part of a host's name must not pass for one that was not read.
  if (!/^\d*$/.test(wanted)) tests.push((rank) => rank.host.includes(wanted));
  const found = tests.map((test) => job().ranks.filter(test)).find((ranks) => ranks.length);
  choose(found ?? [], wanted && "No rank or host of that name was read.");
}

// The cells share one tab stop, and the arrow keys move it.
function wireCell(cell, index) {
  cell.tabIndex = index ? -1 : 0;
  cell.addEventListener("focus", () => {
    for (const other of cells) other.tabIndex = other === cell ? 0 : -1;
    choose(job().ranks.filter((rank) => rank.id === cell.dataset.rank));
  });
  cell.addEventListener("click", (event) => {
    if (!event.detail) return; // by Enter, which goes on to the stack
    event.preventDefault();
    cell.focus();
  });
  cell.addEventListener("keydown", (event) => {
    const host = cell.closest(".host");
    const next = {
      ArrowLeft: cells[index - 1],
      ArrowRight: cells[index + 1],
      ArrowUp: cells.slice(0, index).findLast((other) => !host.contains(other)),
      ArrowDown: cells.slice(index).find((other) => !host.contains(other)),
      Home: cells[0],
      End: cells.at(-1),
    }[event.key];
    if (next && !(event.altKey || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      next.focus();
    }
  });
}

document.querySelectorAll(".paste").forEach(addCopyButton);
cells.forEach(wireCell);
document.querySelector(".finder")?.removeAttribute("hidden");
document.getElementById("find")?.addEventListener("input", (event) => find(event.target.value));
overview?.addEventListener("click", (event) => {
  const { columns, rows, ranks } = job();
  const box = overview.getBoundingClientRect();
  const row = Math.floor((rows * (event.clientY - box.top)) / box.height);
  const at = row * columns + Math.floor((columns * (event.clientX - box.left)) / box.width);
  choose(ranks.filter((rank) => rank.at === at));
});
