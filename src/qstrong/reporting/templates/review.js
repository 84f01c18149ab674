// The review page. The user's data reaches the document only through `textContent` and `Option`, never as markup.
const { columns, classes, rows, earlierRecords } = JSON.parse(document.getElementById("content").textContent);
const list = document.querySelector("main");
const downloadButton = document.getElementById("download");
const { storageKey } = list.dataset;

// The class index that was decided, by row index.
let decisions = new Map();
let currentIndex = 0;

function accessStorage(operation) {
  try {
    operation(localStorage);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    document.getElementById("storage-warning").hidden = false;
  }
}

function loadDecisions() {
  accessStorage((storage) => (decisions = new Map(JSON.parse(storage.getItem(storageKey)))));
  rows.forEach((_, index) => renderDecision(index));
  renderProgress();
}

// `classIndex` is undefined to clear the decision.
function setDecision(index, classIndex) {
  if (classIndex === undefined) decisions.delete(index);
  else decisions.set(index, classIndex);
  accessStorage((storage) => storage.setItem(storageKey, JSON.stringify([...decisions])));
  renderDecision(index);
  renderProgress();
}

function renderDecision(index) {
  const [card, row, classIndex] = [cards[index], rows[index], decisions.get(index)];
  const state = classIndex === undefined ? "undecided" : classIndex === row.given ? "confirmed" : "corrected";
  const descriptions = { undecided: "", confirmed: "Confirmed", corrected: `Corrected to ${classes[classIndex]?.name}` };
  card.dataset.state = state;
  card.querySelector(".decision").textContent = descriptions[state];
  card.querySelector(".confirm").ariaPressed = classIndex === row.given;
  card.querySelector(".suggest").ariaPressed = classIndex === row.suggested;
  card.querySelector(".clear").hidden = state === "undecided";
  const select = card.querySelector("select");
  if (select !== document.activeElement) select.value = "";
}

function renderProgress() {
  const correctedCount = [...decisions].filter(([index, classIndex]) => classIndex !== rows[index].given).length;
  document.getElementById("progress").textContent =
    `${decisions.size} of ${rows.length} decided: ${decisions.size - correctedCount} confirmed, ${correctedCount} corrected`;
  downloadButton.disabled = decisions.size + earlierRecords.length === 0;
}

function setCurrentIndex(index) {
  cards[currentIndex].classList.remove("current");
  currentIndex = Math.max(0, Math.min(rows.length - 1, index));
  cards[currentIndex].classList.add("current");
}

function focusCard(index) {
  setCurrentIndex(index);
  cards[currentIndex].focus({ preventScroll: true });
  cards[currentIndex].scrollIntoView({ block: "nearest" });
}

// Options are created on first use, because 1,000 rows of 1,000 classes would be a million elements.
function fillOptions(select) {
  if (select.length === 1) select.append(...classes.map(({ name }, classIndex) => new Option(name, classIndex)));
}

function createElement(tagName, text) {
  return Object.assign(document.createElement(tagName), { textContent: text, dir: "auto" });
}

function createCard(row, index) {
  const card = document.querySelector("template").content.firstElementChild.cloneNode(true);
  const [confirmButton, suggestButton, clearButton] = card.querySelectorAll("button");
  const select = card.querySelector("select");
  const score = row.score === null ? "not checked" : `score ${row.score.toFixed(3)}`;
  card.querySelector("h2").textContent = `Row ${row.id}`;
  card.querySelector(".given").textContent = `labeled ${classes[row.given].name}`;
  card.querySelector(".score").textContent = row.split ? `${row.split} split, ${score}` : score;
  card.querySelector(".flag").hidden = !row.isIssue;
  if (row.image) card.querySelector("img").src = row.image;
  else card.querySelector("img").remove();
  row.cells.forEach((text, columnIndex) => {
    const cell = card.querySelector("dl").appendChild(document.createElement("div"));
    cell.append(createElement("dt", columns[columnIndex]), createElement("dd", text));
  });
  confirmButton.textContent = `Confirm ${classes[row.given].name}`;
  suggestButton.textContent = `Change to ${classes[row.suggested].name}`;
  suggestButton.hidden = row.suggested === row.given;

  confirmButton.onclick = () => setDecision(index, row.given);
  suggestButton.onclick = () => setDecision(index, row.suggested);
  clearButton.onclick = () => setDecision(index, undefined);
  select.onfocus = select.onpointerdown = () => fillOptions(select);
  select.onchange = () => setDecision(index, select.value === "" ? undefined : Number(select.value));
  select.onblur = () => (select.value = "");
  card.addEventListener("focusin", () => setCurrentIndex(index));
  return card;
}

function decideAndAdvance(classIndex) {
  setDecision(currentIndex, classIndex);
  focusCard(currentIndex + 1);
}

// Letters, because a digit would be mistaken for a numeric label.
const decisionShortcuts = {
  c: (row) => decideAndAdvance(row.given),
  s: (row) => row.suggested !== row.given && decideAndAdvance(row.suggested),
  a: () => cards[currentIndex].querySelector("select").focus(),
  x: () => setDecision(currentIndex, undefined),
};
const cardShortcuts = {
  ...decisionShortcuts,
  j: () => focusCard(currentIndex + 1),
  k: () => focusCard(currentIndex - 1),
  ArrowDown: () => focusCard(currentIndex + 1),
  ArrowUp: () => focusCard(currentIndex - 1),
};
// In a `select`, the other keys search its options.
const selectShortcuts = { Enter: () => focusCard(currentIndex + 1), Escape: () => focusCard(currentIndex) };

function handleKey(event) {
  const shortcut = (event.target instanceof HTMLSelectElement ? selectShortcuts : cardShortcuts)[event.key];
  if (!shortcut || !rows.length || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // A held key moves, but does not decide rows that nobody has seen.
  if (!(event.repeat && event.key in decisionShortcuts)) shortcut(rows[currentIndex]);
}

function downloadDecisions() {
  const records = [...decisions].map(([index, classIndex]) => [rows[index].field, classes[classIndex].field]);
  const quote = (field) => (/[",;\t|\n]|^\s/.test(field) ? `"${field.replaceAll('"', '""')}"` : field);
  const lines = [["row", "label"], ...earlierRecords, ...records].map((record) => `${record.map(quote).join(",")}\n`);
  // Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
  const url = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href: url, download: "verified.csv" }).click();
}

const cards = rows.map(createCard);
list.append(...cards);
loadDecisions();
if (decisions.size) focusCard([...decisions.keys()].at(-1) + 1);
else if (rows.length) setCurrentIndex(0);
downloadButton.onclick = downloadDecisions;
addEventListener("keydown", handleKey);
// Another tab with this page changed the decisions.
addEventListener("storage", (event) => event.key === storageKey && loadDecisions());
