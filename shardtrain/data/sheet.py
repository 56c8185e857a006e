"""Contact sheets: labelled rows of images in one picture."""

from PIL import Image, ImageDraw, ImageFont, ImageOps

_GAP = 6
_LABEL_HEIGHT = 20
_SMALLEST_CELL, _LARGEST_CELL = 96, 512
_NARROWEST = 320


def contact_sheet(rows: list[tuple[str, list[Image.Image]]]) -> Image.Image:
    longest = max(max(image.size) for _, images in rows for image in images)
    cell = min(max(longest, _SMALLEST_CELL), _LARGEST_CELL)
    # Tiny images are enlarged without blur, so that their pixels can be judged.
    resampling = Image.Resampling.NEAREST if cell > longest else Image.Resampling.LANCZOS
    width = max(_GAP + max(len(images) for _, images in rows) * (cell + _GAP), _NARROWEST)
    row_height = _LABEL_HEIGHT + cell + _GAP
    sheet = Image.new("RGB", (width, len(rows) * row_height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, (label, images) in enumerate(rows):
        top = index * row_height
        text = " ".join(label.split())[:width]
        while draw.textlength(text, font) > width - 2 * _GAP:
            text = text.removesuffix("...")[:-2] + "..."
        draw.text((_GAP, top + 3), text, fill="black", font=font)
        for column, image in enumerate(images):
            sheet.paste(
                ImageOps.contain(image, (cell, cell), resampling),
                (_GAP + column * (cell + _GAP), top + _LABEL_HEIGHT),
            )
    return sheet
