import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hf_debias.data import convert_to_table, files, get_column, load_vqa
from hf_debias.data.images import records as image_records
from hf_debias.data.images.decoding import ImageRecord, find_image_error, inspect_image, load_image, store_image
from hf_debias.data.images.identity import index_images_by_identity
from hf_debias.data.images.pixel_scale import PixelRange, fit_pixel_scale
from hf_debias.data.validation import MAX_LINES_PER_ISSUE_TYPE, MAX_TEXT_CHARACTERS, validate_table
from hf_debias.errors import UserError
from hf_debias.evaluation.analysis.leaks import find_leaks
from hf_debias.evaluation.scoring.grounding import mismatch_images


def test_load_image_applies_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotate 90 degrees clockwise, which moves the left pixel to the top.
    Image.fromarray(np.array([[255, 0, 0]], np.uint8)).save("a.png", exif=exif)
    assert np.asarray(load_image("a.png"))[..., 0].tolist() == [[255], [0], [0]]


@pytest.mark.parametrize(
    ("name", "image", "options", "expected_color"),
    [
        ("gray.png", Image.new("L", (8, 8), 90), {}, (90, 90, 90)),
        ("binary.png", Image.new("1", (8, 8), 1), {}, (255, 255, 255)),
        ("palette.gif", Image.new("P", (8, 8), (200, 0, 9)), {}, (200, 0, 9)),
        ("transparent_palette.png", Image.new("P", (8, 8), (200, 0, 9)), {"transparency": 0}, (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {}, (0, 255, 255)),
        ("translucent.png", Image.new("RGBA", (8, 8), (0, 0, 0, 128)), {}, (127, 127, 127)),
        ("transparent_gray.png", Image.new("LA", (8, 8), (0, 0)), {}, (255, 255, 255)),
    ],
)
def test_load_image_converts_every_mode_to_rgb(name, image, options, expected_color):
    image.save(name, **options)
    assert load_image(name).getpixel((0, 0)) == expected_color
    assert load_image(Path(name).read_bytes()).getpixel((0, 0)) == expected_color
    assert find_image_error(name) == ""


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("12.png", np.array([0, 1365, 4095], np.uint16)),
        ("16.png", np.array([0, 21845, 65535], np.uint16)),
        ("big_endian.tif", np.array([0, 21845, 65535], ">u2")),
        ("signed.tif", np.array([-1000, 0, 2000], np.int32)),
        ("float.tif", np.array([np.nan, 1 / 3, 1], np.float32)),
    ],
)
def test_load_image_scales_high_bit_depth_samples_without_clipping(name, pixels):
    Image.fromarray(pixels[None]).save(name)
    assert np.asarray(load_image(name))[0, :, 0].tolist() == [0, 85, 255]


def encode_16_bit_png(pixels):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBxxx", len(pixels), 1, 16, {2: 4, 3: 2, 4: 6}[len(pixels[0])])
    rows = b"IDAT" + zlib.compress(b"\0" + np.array(pixels, ">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(header) + encode_chunk(rows) + encode_chunk(b"IEND")


def encode_16_bit_tiff(pixels, compressed=False):
    strip = np.array(pixels, "<u2").tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: len(pixels), 257: 1, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3, 279: len(strip)}
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in tags)
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + directory + bytes(4)


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize(
    "encode", [encode_16_bit_png, encode_16_bit_tiff, lambda pixels: encode_16_bit_tiff(pixels, compressed=True)]
)
def test_load_image_preserves_brightness_and_levels_of_16_bit_color(encode, bit_depth):
    colors = [[255, 0, 100], [3, 77, 201]]
    Path("image").write_bytes(encode((np.array(colors) / 255 * (2**bit_depth - 1)).round()))
    with Image.open("image") as opened_image:
        for source in ("image", Path("image").read_bytes(), opened_image, opened_image):
            assert np.asarray(load_image(source)).tolist() == [colors]


def test_load_image_excludes_alpha_from_scale_of_16_bit_color():
    assert np.asarray(load_image(encode_16_bit_png([[4095, 0, 1365, 65535], [0, 0, 0, 0]]))).tolist() == [
        [[255, 0, 85], [255, 255, 255]]
    ]


def test_load_image_does_not_stretch_contrast_of_dark_16_bit_image():
    assert load_image(Image.fromarray(np.array([[0, 2730]], np.uint16))).getpixel((1, 0)) == (170, 170, 170)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("image_size", [13_300, 100_000])
def test_load_image_raises_from_header_when_pixel_count_exceeds_limit(write_image, image_size):
    data = write_image("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", image_size, image_size) + data[24:29]
    with pytest.raises(UserError, match="more than 175,000,000 pixels"):
        load_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.fixture
def invalid_table(write_file, write_image):
    write_image("a.png")
    Image.effect_noise((64, 64), 50).save("complete.jpg")
    write_file("truncated.jpg", Path("complete.jpg").read_bytes()[:-500])
    write_file("page.png", "<html>")
    overrides = [
        {},
        {"image": "missing.png"},
        {"image": "truncated.jpg"},
        {"image": "page.png"},
        {"image": None},
        {"image": ["a.png", "complete.jpg"]},
        {"question": " "},
        {"question": "x" * (MAX_TEXT_CHARACTERS + 1)},
        {"answer": ""},
        {"qid": 0},
        {"question": "x" * MAX_TEXT_CHARACTERS},
    ]
    rows = [
        {"qid": index, "image": "a.png", "question": "Q", "answer": "A"} | override
        for index, override in enumerate(overrides)
    ]
    return load_vqa(write_file("q.jsonl", rows))["train"]


def test_validate_table_reports_all_issues_in_one_error(invalid_table):
    with pytest.raises(UserError) as error_info:
        validate_table(invalid_table)
    expected_fragments = [
        "9 of 11",
        "missing.png does not exist",
        "truncated.jpg cannot be read",
        "page.png is not an image",
    ]
    expected_fragments += [
        "No image: 1",
        "Several images: 1",
        "Empty question: 1",
        "Over-long question: 1",
        "Empty answer: 1",
    ]
    expected_fragments += [
        "Duplicate id: 1",
        *(f"q.jsonl, line {line}:" for line in (5, 6, 7, 9, 10)),
        "`skip_invalid=True`",
    ]
    assert [fragment for fragment in expected_fragments if fragment not in str(error_info.value)] == []


def test_validate_table_drops_and_counts_rows_with_skip_invalid(invalid_table, caplog):
    assert get_column(validate_table(invalid_table, skip_invalid=True), "question_id") == [0, 10]
    assert "Skipping 9 of 11" in caplog.text


def test_validate_table_ignores_answers_and_images_when_not_required(invalid_table):
    valid_table = validate_table(invalid_table, skip_invalid=True, need_answers=False, need_images=False)
    assert get_column(valid_table, "question_id") == [0, 1, 2, 3, 4, 5, 8, 10]


def test_validate_table_checks_table_modified_by_map(invalid_table):
    edited_table = invalid_table.select([0]).map(lambda row: {"question": "\u3000", "answers": [" ", None]})
    with pytest.raises(UserError, match="(?s)Empty question: 1.*Empty answer: 1"):
        validate_table(edited_table)


def test_validate_table_raises_and_writes_full_report_when_all_rows_are_invalid(write_file):
    rows = [{"image": f"{index}.png", "question": "Q", "answer": "A"} for index in range(MAX_LINES_PER_ISSUE_TYPE + 5)]
    with pytest.raises(UserError, match="and 5 more") as error_info:
        validate_table(load_vqa(write_file("q.csv", rows))["train"], skip_invalid=True)
    assert Path(str(error_info.value).rpartition("is in ")[2]).read_text().count("does not exist") == len(rows)


def test_validate_table_decodes_again_only_when_file_changes(write_file, write_image, monkeypatch):
    inspected_paths = []
    monkeypatch.setattr(files, "MIN_FILES_TO_CACHE", 1)
    monkeypatch.setattr(
        image_records, "inspect_image", lambda path: inspected_paths.append(path) or inspect_image(path)
    )
    rows = [{"image": write_image(name).name, "question": "Q", "answer": "A"} for name in ("a.png", "a.png", "b.png")]
    table = validate_table(validate_table(load_vqa(write_file("q.csv", rows))["train"]))
    assert len(inspected_paths) == 2
    write_file("b.png", "broken")
    with pytest.raises(UserError, match="b.png is not an image"):
        validate_table(table)
    assert len(inspected_paths) == 3


def test_validate_table_decodes_again_when_decoder_version_changes(write_image, monkeypatch):
    monkeypatch.setattr(files, "MIN_FILES_TO_CACHE", 1)
    table = validate_table(convert_to_table([{"image": write_image("a.png"), "question": "Q", "answer": "A"}]))
    monkeypatch.setattr(image_records, "inspect_image", lambda path: ImageRecord("refused by the next decoder"))
    image_records._serialize_record.cache_clear()
    validate_table(table)
    monkeypatch.setattr(image_records, "DECODER_VERSION", image_records.DECODER_VERSION + 1)
    with pytest.raises(UserError, match="refused by the next decoder"):
        validate_table(table)


GRADIENT = np.tile(np.linspace(0, 1, 64), (64, 1))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "value", "pixel_count"),
    [
        *((np.uint16, 0, 4095, value, 3) for value in (4096, 4200, 5000, 40_000, 65535)),
        *((np.float32, 0, 1, value, 3) for value in (1.001, 1.5, 300, -0.001, -5, np.inf)),
        (np.int32, 0, 4095, -1, 3),
        (np.int32, -1024, 3071, 20_000, 3),
        (np.uint16, 0, 4095, 65535, 2560),
        *((np.int32, -1024, 3071, value, 2560) for value in (-1500, -2000, -32768)),
        (np.int32, 0, 4095, -2000, 2560),
        *((np.float32, 0, 1, value, 2560) for value in (np.nan, -9999, -3.4e38)),
    ],
)
def test_load_image_keeps_scale_with_outliers_or_padding(dtype, low, high, value, pixel_count):
    samples = (low + GRADIENT * (high - low)).astype(dtype)
    samples.flat[:pixel_count] = value
    Image.fromarray(samples).save("a.tif")
    np.testing.assert_allclose(np.asarray(load_image("a.tif"))[-1, :, 0], GRADIENT[0] * 255, atol=0.6)


@pytest.mark.parametrize("compression", ["raw", "tiff_deflate"])
@pytest.mark.parametrize(("dtype", "high"), [(np.uint16, 65535), (np.uint16, 4095), (np.float32, 1)])
def test_load_image_inverts_high_bit_depth_tiff_with_white_is_zero(dtype, high, compression):
    samples = np.array([[0, high / 3, high]]).astype(dtype)
    Image.fromarray(samples).save("a.tif", tiffinfo={262: 0}, compression=compression)
    with Image.open("a.tif") as opened_image:
        for source in ("a.tif", store_image(opened_image)):
            assert np.asarray(load_image(source))[0, :, 0].tolist() == [255, 170, 0]


def test_load_image_keeps_depth_of_gray_png_with_alpha():
    assert np.asarray(load_image(encode_16_bit_png([[1365, 65535], [4095, 65535], [0, 0]])))[0, :, 0].tolist() == [
        85,
        255,
        255,
    ]


def encode_planar_tiff(pixels, compressed):
    planes = [plane.tobytes() for plane in np.array(pixels, "<u2").T]
    planes = list(map(zlib.compress, planes)) if compressed else planes
    sizes = list(map(len, planes))
    data = struct.pack("<6I", *np.cumsum([32, *sizes[:2]]), *sizes) + b"".join(planes)
    tags = {256: len(pixels), 257: 1, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3, 279: 20, 284: 2}
    entries = [struct.pack("<HHII", tag, *((4, 3) if tag in (273, 279) else (3, 1)), tags[tag]) for tag in tags]
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 9) + b"".join(entries) + bytes(4)


def test_load_image_refuses_planar_tiff_only_when_bits_would_be_lost():
    colors = np.array([[255, 0, 100], [3, 77, 201]])
    for high, compressed in [(4095, False), (65535, False), (65535, True)]:
        encoded = encode_planar_tiff((colors / 255 * high).round(), compressed)
        assert np.asarray(load_image(encoded)).tolist() == [colors.tolist()]
    with pytest.raises(UserError, match="compressed planar 16-bit TIFF"):
        load_image(encode_planar_tiff(colors * 16, compressed=True))


def test_store_image_keeps_depth_of_pil_images():
    sources = [Image.new(mode, (1, 1), 1365) for mode in ("I;16", "I;16B", "I", "F")]
    sources += [Image.open(io.BytesIO(encode_16_bit_png([pixel]))) for pixel in ([1365] * 3, [1365] * 3 + [65535])]
    table = convert_to_table([{"image": image, "question": "Q"} for image in sources])
    scale = {"integer": [0, 16383], "float": [0, 16383]}
    assert [load_image(path, scale).getpixel((0, 0)) for path in get_column(table, "image")] == [(21, 21, 21)] * 6


def test_fit_pixel_scale_ignores_single_outlier_image():
    ranges = [PixelRange("integer", 0, 3000)] * 200 + [PixelRange("integer", -500, 60_000), PixelRange("float", 0, 0.7)]
    assert fit_pixel_scale(ranges) == {"integer": [0, 4095], "float": [0, 1]}


def test_load_image_shrinks_side_whose_padded_square_exceeds_pixel_limit():
    assert load_image(Image.new("L", (20_000, 100))).size == (13_228, 67)


def test_image_identity_follows_content_and_uses_id_only_without_file(write_image):
    write_image("a.bmp"), write_image("copy.bmp"), write_image("b.bmp", 1), write_image("c.bmp", 2)
    references = [("a.bmp", 0), ("copy.bmp", 1), ("b.bmp", 0), (None, 2), (None, 3), ("missing.bmp", 3), ("c.bmp", 2)]
    table = convert_to_table(
        [{"image": image, "image_id": image_id, "question": "Q"} for image, image_id in references]
    )
    assert index_images_by_identity(table).tolist() == [0, 0, 1, 2, 3, 3, 2]


def test_mismatch_images_exchanges_different_files_with_one_id(write_image):
    table = convert_to_table(
        [{"image": write_image(f"{red_level}.bmp", red_level), "image_id": 0, "question": "Q"} for red_level in (0, 1)]
    )
    assert get_column(mismatch_images(table), "image") == get_column(table, "image")[::-1]


def test_find_leaks_reports_no_shared_image_for_rows_without_images():
    (leak,) = find_leaks({name: convert_to_table([{"question": "Q"}]) for name in ("train", "test")})
    assert leak["shared_images"] == []
