// Keeps the page current, except while it is out of sight or the reader is in the middle of something.
const PAUSE = 3000;

async function refresh() {
  const main = document.querySelector("main");
  if (document.hidden || !getSelection().isCollapsed || main.contains(document.activeElement)) return;
  const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  main.replaceChildren(...page.querySelector("main").childNodes);
}

async function keepCurrent() {
  const failed = await refresh().then(() => false, () => true);
  document.getElementById("stale").hidden = !failed;
  setTimeout(keepCurrent, PAUSE);
}

setTimeout(keepCurrent, PAUSE);
