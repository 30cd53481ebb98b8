// Reads a file into an attachment: an image of a size that models can use, or text.

const LONGEST_SIDE = 1536; // pixels. Three photos then take about 2 MB of a request.
const PNG_LENGTH = 700_000; // characters of a data URL, above which an image is not worth keeping exact
const TEXT_BYTES = 1 << 20;

export function isImage({ type }) {
  return type.startsWith("image/") && type !== "image/svg+xml"; // which is text
}

/** Drawing it anew also turns a photo upright, and drops its metadata, such as where it was taken. */
async function imageUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Try JPEG or PNG.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG would make transparent parts black
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const exact = file.type !== "image/jpeg" && canvas.toDataURL("image/png");
  return exact && exact.length <= PNG_LENGTH ? exact : canvas.toDataURL("image/jpeg", 0.88);
}

async function textOf(file) {
  const unusable = new Error(`${file.name} cannot be attached. It must be an image, or UTF-8 text of up to 1 MB.`);
  if (file.size > TEXT_BYTES) throw unusable;
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
  } catch {
    throw unusable;
  }
  if (text.includes("\0") || text.startsWith("%PDF-")) throw unusable;
  return text;
}

export async function attachmentOf(file) {
  return isImage(file) ? { name: file.name, url: await imageUrl(file) } : { name: file.name, text: await textOf(file) };
}
