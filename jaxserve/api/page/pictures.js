// Pictures that are pasted, dropped or picked, and wait in a tray for the next message. Each is a data URL.
"use strict";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_BYTES_AS_IT_IS = 1 << 20;
const LONGEST_SIDE = 2048;

let tray = [];
/** Settles once every file so far has been read. */
let trayIsReady = Promise.resolve();

const thumbnail = (url) => Object.assign(new Image(), { src: url, alt: "A picture" });

function setTray(pictures) {
  tray = pictures;
  const buttons = tray.map((url, place) => {
    const button = Object.assign(document.createElement("button"), { type: "button" });
    button.setAttribute("aria-label", `Remove picture ${place + 1}`);
    button.append(thumbnail(url));
    button.onclick = () => {
      setTray(tray.filter((_, other) => other !== place));
      byId("prompt").focus();
    };
    return button;
  });
  byId("tray").replaceChildren(...buttons);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** A large one is shrunk, since it is sent again with every later message. */
async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  try {
    if (SENT_AS_THEY_ARE.includes(file.type) && file.size <= MOST_BYTES_AS_IT_IS) return await asDataUrl(file);
    const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
    const canvas = document.createElement("canvas");
    canvas.width = Math.max(1, Math.round(scale * bitmap.width));
    canvas.height = Math.max(1, Math.round(scale * bitmap.height));
    const pen = canvas.getContext("2d");
    pen.fillStyle = "white";
    pen.fillRect(0, 0, canvas.width, canvas.height);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    return canvas.toDataURL("image/jpeg", 0.9);
  } finally {
    bitmap.close();
  }
}

async function addPicture(file) {
  const most = chosenModel()?.max_pictures;
  if (!most) return setText("problem", "This model reads only text, so it cannot take a picture.");
  if (tray.length >= most) return setText("problem", `This model takes at most ${counted(most, "picture")}.`);
  try {
    const url = await readPicture(file);
    setTray([...tray, url]);
  } catch {
    setText("problem", `${file.name} is not a picture that this browser can read.`);
  }
}

function addPictures(files) {
  if (byId("prompt").disabled) return;
  setText("problem", "");
  for (const file of files) trayIsReady = trayIsReady.then(() => addPicture(file));
  byId("prompt").focus();
}

document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // A spreadsheet or a word processor adds a picture of the text that was copied.
  const isText = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isText) return;
  event.preventDefault();
  addPictures(files);
};

// Left to itself, the browser would open a dropped file in place of this page.
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};

document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addPictures(event.dataTransfer.files);
};

byId("attach").onclick = () => byId("files").click();

byId("files").onchange = () => {
  addPictures(byId("files").files);
  byId("files").value = "";
};
