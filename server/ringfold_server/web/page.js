const connection = document.getElementById("connection");
let heardAt = Date.now();

async function refresh() {
  let problem = "the coordinator does not answer";
  try {
    // Not location.href: fetch refuses a URL that holds credentials.
    const url = location.origin + location.pathname + location.search;
    const reply = await fetch(url, { signal: AbortSignal.timeout(5000) });
    if ([401, 403].includes(reply.status)) problem = "the token was refused, so reload and give the new one";
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const [shown, fresh] = [document, page].map((each) => each.querySelector("main"));
    const isSelecting = !getSelection().isCollapsed;
    if (!isSelecting && !shown.isEqualNode(fresh)) shown.replaceWith(fresh);
    connection.textContent = isSelecting ? "paused while text is selected" : "live";
    document.body.classList.remove("stale");
    heardAt = Date.now();
  } catch {
    connection.textContent = `${problem}: this is ${Math.round((Date.now() - heardAt) / 1000)} s old`;
    document.body.classList.add("stale");
  }
  setTimeout(refresh, 1000);
}

refresh();
