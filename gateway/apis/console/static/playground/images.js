// Turns a picture into the data URL that a message holds.

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// A photograph would otherwise be uploaded at every turn, and fill the tab's storage alone.
const MOST_BYTES = 1e6;
const LONGEST_SIDE = 2048;

export async function readImage(file) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const isFit = file.size <= MOST_BYTES && SENT_AS_THEY_ARE.includes(file.type);
  return { name: file.name, url: isFit ? await dataURL(file) : shrunk(picture) };
}

function dataURL(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function shrunk(picture) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  // JPEG would make what is transparent black.
  pen.fillRect(0, 0, width, height);
  pen.drawImage(picture, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
