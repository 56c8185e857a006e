// The page can be read without this script, which plays its clips and keeps it fresh.
const RELOAD_MS = 60_000, IDLE_MS = 15_000;
const all = (selector) => [...document.querySelectorAll(selector)];

// Only the clips in view are loaded and played.
const clips = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) target.play().catch(() => {});
    else target.pause();
  }
});
if (!matchMedia("(prefers-reduced-motion)").matches) all("video").forEach((clip) => clips.observe(clip));

for (const medium of all("img, video")) {
  // Tiny pictures are enlarged without blur, so that their pixels can be judged.
  const sharpen = () => medium.classList.toggle("enlarged", medium.naturalHeight < medium.clientHeight);
  const report = () => (document.getElementById("missing").hidden = false);
  medium.addEventListener("load", sharpen);
  medium.addEventListener("error", report);
  if (medium.complete) (medium.naturalHeight ? sharpen : report)();
}

const time = document.querySelector("time"), written = time.textContent;
function showAge() {
  const minutes = Math.floor((Date.now() - new Date(time.dateTime)) / 60_000);
  time.textContent = written + (minutes < 2 ? "" : `, ${minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h`} ago`);
}
showAge();

// A reload keeps the reader's choices, and how far each row was scrolled.
all("input").forEach((box) => (box.checked = history.state?.checked[box.id] ?? box.checked));
addEventListener("load", () => all(".scroll").forEach((row, index) => (row.scrollLeft = history.state?.scrolled[index] ?? 0)));

let loadedAt = Date.now(), usedAt = 0;
for (const use of ["pointerdown", "pointermove", "wheel", "keydown"]) addEventListener(use, () => (usedAt = Date.now()));
setInterval(() => {
  showAge();
  const isInUse = Date.now() - usedAt < IDLE_MS || document.fullscreenElement;
  if (!("reloads" in document.body.dataset) || isInUse || Date.now() - loadedAt < RELOAD_MS) return;
  const checked = Object.fromEntries(all("input").map((box) => [box.id, box.checked]));
  history.replaceState({ checked, scrolled: all(".scroll").map((row) => row.scrollLeft) }, "");
  location.reload();
}, 5000);
