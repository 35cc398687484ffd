"""Images that are not 8-bit RGB come out as a viewer shows them, on one scale for the whole dataset."""

import io
import shutil
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

import sparkml
from sparkml import SparkMLError
from sparkml.preprocess import viewing
from sparkml.preprocess.deep.ranges import choose_range, levels_of
from sparkml.preprocess.images import BadImage, Geometry
from sparkml.rendering import Rendering
from tests.helpers import PROJECT, encoded, picture, put, records, shared

pytestmark = pytest.mark.usefixtures("here")
RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def dicom(stored, photometric="MONOCHROME2", bits=12, **attributes):
    file = pydicom.Dataset()
    file.set_pixel_data(stored, photometric, bits)
    file.update({"SOPClassUID": pydicom.uid.CTImageStorage, "PatientName": "Secret^Name", **attributes})
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def shown(data, rendering=Rendering(), shape=(16, 16, 1)):  # noqa: B008
    return viewing.prepared(data, Geometry(*shape, "crop"), None, rendering).astype(int).squeeze()


def prepared(files, output="out", **options):
    """The dataset of these files, and the stored pixels of each."""
    for name, data in files.items():
        put(f"in/{name}", data)
    data = sparkml.prepare("in", output, encoding="raw", **options)
    stored = {name: np.frombuffer(row["image"][0], np.uint8).reshape(data.shape) for name, row in records(data).items()}
    return data, {name: pixels.astype(int).squeeze() for name, pixels in stored.items()}


def colour(values):
    return np.dstack([values] * 3)


@pytest.mark.parametrize(
    ("write", "kind", "ends", "expected"),
    [
        *((encoded, np.uint16, (0, 2**bits - 30), (0, 2**bits - 1)) for bits in (10, 12, 14, 16)),
        (lambda values: imagecodecs.png_encode(colour(values)), np.uint16, (0, 4000), (0, 4095)),
        (lambda values: tiff(colour(values), compression="lzw"), np.uint16, (0, 1000), (0, 1023)),
        (
            lambda values: tiff(np.stack([values] * 3), photometric="rgb", planarconfig="separate"),
            np.float32,
            (0, 0.9),
            (0, 1),
        ),
        (lambda values: tiff(values, byteorder=">"), np.int16, (-1000, 3000), (-1000, 3000)),
        (tiff, np.float64, (250.5, 320), (250.5, 320)),
        (encoded, np.uint16, (30000, 30500), (30000, 30500)),
        (dicom, np.uint16, (0, 4000), (0, 4095)),
    ],
)
def test_one_range_holds_for_all_files(write, kind, ends, expected):
    values = {f"{top}": (ends[0] + RAMP * top * (ends[1] - ends[0])).astype(kind) for top in (0.25, 1)}
    data, stored = prepared({name: write(each) for name, each in values.items()})
    assert data._manifest.rendering.pixel_range == pytest.approx(expected)
    for name, each in values.items():
        pixels = stored[name] if stored[name].ndim == 2 else stored[name][:, :, 1]
        assert np.abs(pixels - (each.astype(float) - expected[0]) * 255 / np.ptp(expected)).max() <= 0.51
    assert f"pixel range {data._manifest.rendering.range_text}" in Path("out/report.html").read_text()


def test_hot_pixels_gaps_and_a_rogue_file_do_not_darken_the_rest(any_size, said):
    files = {f"{number}.tif": (RAMP * 4000).astype(np.float32) + number for number in range(60)}
    files["0.tif"][3, 3], files["1.tif"][:8], files["2.tif"][:2], files["3.tif"][:2] = 65535, -9999, np.nan, -3.4e38
    files["4.tif"] += 50_000
    data, stored = prepared({name: tiff(values) for name, values in files.items()})
    assert data._manifest.rendering.pixel_range == (0, 4059)
    assert (stored["1.tif"][:8].max(), stored["2.tif"][:2].max(), stored["4.tif"].min()) == (0, 0, 255)
    assert "Most values of 1 image are outside the pixel range of 0 to 4,059" in said.text


@given(st.lists(st.floats(width=32), min_size=1, max_size=20))
def test_any_values_get_a_range_that_can_be_divided_by(values):
    low, high, is_whole = levels_of(np.array(values, np.float32))
    low, high = choose_range([low], [high], is_whole)
    assert np.isfinite([low, high]).all() and low < high


def test_8_bits_are_never_stretched_and_a_mix_says_so(said):
    files = {"a.png": encoded((RAMP * 60).astype(np.uint8)), "b.png": encoded((RAMP * 2000).astype(np.uint16))}
    _, stored = prepared(files, pixel_range=(0, 2000))
    assert (stored["a.png"].max(), stored["b.png"].max()) == (60, 255) and "mix depths: 1 of 2" in said.text


def test_like_and_an_update_keep_the_range_and_the_first_release_keeps_its_pixels(said):
    first, _ = prepared({"cat/a.png": encoded((RAMP * 4000).astype(np.uint16))})
    dim = encoded((RAMP * 1000).astype(np.uint16))
    assert prepared({"cat/b.png": dim}, update=True)[1]["cat/b.png"].max() == 62
    shutil.rmtree("in")
    assert prepared({"cat/b.png": dim}, "second", like=first)[1]["cat/b.png"].max() == 62
    with pytest.raises(SparkMLError, match=r"pixel_range is .*but `like` has"):
        prepared({}, "third", like=first, pixel_range="0,1000")
    assert prepared({}, "old", like=PROJECT / "tests/golden/dataset-1")[1]["cat/b.png"].max() <= 4
    assert "Most of the stored images are nearly black" in said.text
    assert (shown(dim, None).max(), shown(dim, first._manifest.rendering).max()) == (4, 62)


@pytest.mark.parametrize(("top", "expected"), [(4000, (0, 4095)), (1.0, (0, 1)), (-50.0, (-50, 0))])
def test_arrays_have_one_stored_range_too(top, expected):
    arrays = np.stack([RAMP * top, RAMP * top / 4]).astype(np.uint16 if isinstance(top, int) else np.float32)
    data = sparkml.prepare(arrays, "out", splits={"train": 1})
    again = sparkml.prepare(arrays[1:], "again", like=data, splits={"train": 1})
    assert data._manifest.rendering.pixel_range == expected
    assert records(again)["0"]["image"] == records(data)["1"]["image"]


def test_min_is_white_and_a_tiffs_orientation():
    for top in (1023, 65535):
        page = tiff((RAMP * top).astype(np.uint16), photometric="miniswhite")
        assert np.abs(shown(page) - 255 * (1 - RAMP)).max() <= 1
    turned = tiff(np.rot90(RAMP * 4095).astype(np.uint16), extratags=[(274, "H", 1, 6, True)])
    assert np.abs(shown(turned) - 255 * RAMP).max() <= 1


def test_both_polarities_share_a_range_and_odd_tiffs_are_read_or_doubted(said):
    values = (RAMP * 4095).astype(np.uint16)
    bordered = np.dstack([np.where(RAMP > 0.7, 50, 0).astype(np.uint8)] * 4)
    files = {
        "two.dcm": dicom(values, bits=16),
        "one.dcm": dicom(4095 - values, "MONOCHROME1", 16),
        "by rows.tif": tiff(np.dstack([values] * 13), photometric="minisblack"),
        "pages.tif": tiff(np.stack([values] * 2), photometric="minisblack"),
        "border.tif": tiff(bordered, photometric="rgb", extrasamples=["unassalpha"]),
    }
    _, stored = prepared(files, channels=1)
    assert stored.pop("border.tif").max() == 50 and all(
        np.abs(each - RAMP * 255).max() <= 1 for each in stored.values()
    )
    assert "first page of 1 TIFF file" in said.text and "have floats" not in said.text
    prepared({"float.tif": tiff(RAMP)}, "mixed")
    assert "1 have floats, on a much smaller scale" in said.text


def test_a_fourth_band_is_transparency_only_if_it_looks_it_and_bands_picks_from_many(said):
    bands = np.dstack([np.full((16, 16), value, np.uint8) for value in (10, 20, 30, 90, 120, 150)])
    infrared = tiff(bands[:, :, :4], photometric="rgb", extrasamples=["unassalpha"])
    many = tiff(bands, photometric="minisblack", planarconfig="contig")
    _, stored = prepared({"a.tif": infrared, "b.tif": many})
    assert stored["a.tif"][0, 0].tolist() == stored["b.tif"][0, 0].tolist() == [10, 20, 30]
    assert "looks like data" in said.text and "first bands of 1 image" in said.text
    data, stored = prepared(
        {"c.tif": tiff(bands.transpose(2, 0, 1), photometric="minisblack")}, "picked", bands="5,3,0", max_rejected=0.5
    )
    assert stored["b.tif"][0, 0].tolist() == stored["c.tif"][0, 0].tolist() == [150, 90, 10]
    assert data.rejected["reason"].tolist() == ["it has 4 bands, counted from 0, and bands asks for band 5"]
    assert shown(encoded(bands[:, :, :4]), Rendering(bands=(3,))).max() == 90
    assert sparkml.prepare(bands[None] * 2.0, "arrays", bands=4, pixel_range=(0, 510)).numpy("train")[0].max() == 120
    bands[:8, :, 3], bands[8:, :, 3] = 0, 255
    for depth in (bands[:, :, :4], bands[:, :, :4].astype(np.uint16) * 257):
        cut_out = shown(tiff(depth, photometric="rgb", extrasamples=["unassalpha"]), Rendering((0, 65535)), (16, 16, 3))
        assert cut_out[[0, 15], 0].tolist() == [[255] * 3, [10, 20, 30]]


def test_a_transform_gets_the_full_depth_unless_it_was_written_for_8_bits(said):
    files = {"a.png": encoded((30000 + RAMP * 255).round().astype(np.uint16))}
    transforms = {
        "window": (lambda image: (np.asarray(image) - 30000).astype(np.uint8), True),
        "deep result": (lambda image: image.crop((0, 0, 16, 16)), True),
        "turns white": (lambda image: image.convert("RGB"), False),
        "fails": (ImageOps.autocontrast, False),
    }
    for name, (transform, is_deep) in transforms.items():
        data, stored = prepared(files, name, transform=transform, channels=1)
        assert np.abs(stored["a.png"] - RAMP * 255).max() <= 1 and data._manifest.rendering.deep_transform == is_deep
    assert said.text.count("it is given 8 bits") == 2


def test_dicom_has_its_rescale_window_and_polarity_and_leaves_the_patient_out():
    units = RAMP * 400 - 160
    window = {"WindowCenter": [40, 400], "WindowWidth": [401, 1500]}
    files = {
        "plain.dcm": dicom((units + 1024).round().astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024, **window),
        "no ending": dicom((units * 2).round().astype(np.int16), RescaleSlope=0.5, RescaleIntercept=0, **window),
        "inverted.dcm": dicom(
            (400 - RAMP * 400).round().astype(np.uint16), "MONOCHROME1", WindowCenter=200.5, WindowWidth=401
        ),
        "frames.dcm": dicom(np.stack([RAMP * 255, RAMP * 0]).round().astype(np.uint8), bits=8),
        "cut.dcm": dicom(np.zeros((16, 16), np.uint16))[:-99],
    }
    data, stored = prepared(files, max_rejected=0.5)
    assert len(stored) == 4 and all(np.abs(pixels - RAMP * 255).max() <= 1.5 for pixels in stored.values())
    assert "DICOM" in data.rejected["reason"][0]
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"Secret" in path.read_bytes()]
    assert shown(files["plain.dcm"], Rendering((-160, 640), is_range_given=True))[15, 15] in (127, 128)
    assert (
        shown(dicom(picture(0, 0, (16, 16)), "RGB", 8), shape=(16, 16, 3)).tolist() == picture(0, 0, (16, 16)).tolist()
    )


def swapped_profile():
    """sRGB, with its red and its green changed over."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    struct.pack_into("4s", profile, red, b"gXYZ")
    struct.pack_into("4s", profile, green, b"rXYZ")
    return bytes(profile)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_colour_profile_and_an_orientation_in_xmp_count_but_not_for_the_first_release(kind):
    pixels, more = np.full((16, 16, 3), (200, 40, 90), np.uint8), {} if kind == "TIFF" else {"quality": 100}
    for profile, expected in ((swapped_profile(), (40, 200, 90)), (b"damaged", (200, 40, 90))):
        data = encoded(pixels, kind, icc_profile=profile, **more)
        assert np.abs(shown(data, shape=(8, 8, 3)) - expected).max() <= 4
        assert np.abs(shown(data, None, (8, 8, 3)) - (200, 40, 90)).max() <= 4
    if kind in ("JPEG", "WEBP"):
        xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="3"/></x:xmpmeta>'
        data = encoded((RAMP * 255).astype(np.uint8), kind, xmp=xmp, **more)
        assert np.abs(shown(data) - 255 * (1 - RAMP)).max() <= 4 and np.abs(shown(data, None) - 255 * RAMP).max() <= 4


def test_real_files_at_their_full_range_come_out_as_in_the_first_release():
    for path in (*shared("png").glob("*.png"), *shared("formats").iterdir()):
        data = path.read_bytes()
        before, now = shown(data, None, (24, 24, 3)), shown(data, Rendering((0, 65535)), (24, 24, 3))
        has_profile = "icc_profile" in Image.open(path).info
        assert np.abs(now - before).mean() <= (25 if has_profile else 1), path.name


def test_a_deep_file_past_the_limit_is_rejected_by_its_header():
    data = bytearray(tiff(np.zeros((4, 4), np.uint16)))
    for tag in (256, 257):
        struct.pack_into("<I", data, tifffile.TiffFile(io.BytesIO(data)).pages[0].tags[tag].valueoffset, 60_000)
    with pytest.raises(BadImage, match="past the limit"):
        shown(bytes(data))
    struct.pack_into("<I", data, tifffile.TiffFile(io.BytesIO(data)).pages[0].tags[256].valueoffset, 4)
    with pytest.raises(BadImage, match="fewer strips"):
        shown(bytes(data))


@pytest.mark.parametrize(
    "options",
    [
        {"pixel_range": (5, 5)},
        {"pixel_range": 7},
        {"bands": (0, 1)},
        {"bands": -1},
        {"label_from": "name"},
        {"text_encoding": "hex"},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(SparkMLError, match=f"{next(iter(options))} should be"):
        sparkml.prepare("in", "out", **options)
