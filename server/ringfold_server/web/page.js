const connection = document.getElementById("connection");

async function refresh() {
  try {
    // Not location.href: fetch refuses a URL that holds credentials.
    const url = location.origin + location.pathname + location.search;
    const reply = await fetch(url, { signal: AbortSignal.timeout(5000) });
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const [shown, fresh] = [document, page].map((each) => each.querySelector("main"));
    const isSelecting = !getSelection().isCollapsed;
    if (!isSelecting && !shown.isEqualNode(fresh)) shown.replaceWith(fresh);
    connection.textContent = isSelecting ? "paused while text is selected" : "live";
    document.body.classList.remove("stale");
  } catch {
    connection.textContent = "the coordinator does not answer: this is its last state";
    document.body.classList.add("stale");
  }
  setTimeout(refresh, 1000);
}

refresh();
