const form = document.querySelector(".filter");

function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/);
  const wanted = form.elements.show.value;
  const shown = new Set();
  const rows = document.querySelectorAll("[data-words]");
  for (const { dataset } of rows) {
    const isWanted = !wanted || dataset.tags.split(",").includes(wanted);
    if (isWanted && words.every((word) => dataset.words.toLowerCase().includes(word))) shown.add(dataset.result);
  }
  for (const each of document.querySelectorAll("[data-result]")) each.hidden = !shown.has(each.dataset.result);
  for (const each of document.querySelectorAll(".model, .group")) {
    each.hidden = !each.querySelector("[data-result]:not([hidden])");
  }
  form.elements.count.value = `${shown.size} of ${rows.length}`;
}

function unfold(hash) {
  const card = document.getElementById(hash.slice(1));
  if (card) card.open = true;
}

if (form) {
  form.hidden = false;
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  filter();
}
addEventListener("click", (event) => unfold(event.target.closest("a")?.hash ?? ""));
// Not hashchange, which comes later and would unfold a card that the reader has folded since.
addEventListener("popstate", () => unfold(location.hash));
unfold(location.hash);
