"""Contact sheets: labelled rows of images in one picture."""

from contextlib import suppress

from PIL import Image, ImageDraw, ImageFont, ImageOps

_GAP = 6
_LABEL_HEIGHT = 20
_SMALLEST_CELL, _LARGEST_CELL = 96, 512
_NARROWEST = 320


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Find a font beyond ASCII. With Pillow's own, boxes in a label look as if the caption had been misread."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, 12)
    return ImageFont.load_default(13)


def contact_sheet(rows: list[tuple[str, list[Image.Image]]], columns: int = 1) -> Image.Image:
    """Draw a contact sheet, with `columns` labelled rows side by side."""
    longest = max(max(image.size) for _, images in rows for image in images)
    cell = min(max(longest, _SMALLEST_CELL), _LARGEST_CELL)
    # Tiny images are enlarged without blur, so that their pixels can be judged.
    resampling = Image.Resampling.NEAREST if cell > longest else Image.Resampling.LANCZOS
    width = max(_GAP + max(len(images) for _, images in rows) * (cell + _GAP), _NARROWEST)
    height = _LABEL_HEIGHT + cell + _GAP
    sheet = Image.new("RGB", (width * min(columns, len(rows)), height * -(-len(rows) // columns)), "white")
    draw, font = ImageDraw.Draw(sheet), _font()
    for index, (label, images) in enumerate(rows):
        left, top = index % columns * width + _GAP, index // columns * height
        text = " ".join(label.split())[:width]
        while draw.textlength(text, font) > width - 2 * _GAP:
            text = text.removesuffix("...")[:-2] + "..."
        draw.text((left, top + 3), text, fill="black", font=font)
        for place, image in enumerate(images):
            corner = (left + place * (cell + _GAP), top + _LABEL_HEIGHT)
            sheet.paste(ImageOps.contain(image, (cell, cell), resampling), corner)
    return sheet
