"""Reads the first frame of a DICOM file, with pydicom. Nothing but its pixels is taken from it."""

from __future__ import annotations

import io
import warnings
from typing import Any

import numpy as np

from sparkml.preprocess.deep.samples import Samples, from_bands
from sparkml.preprocess.images import BadImage, check_size
from sparkml.rendering import Range, Rendering


def read(data: bytes, rendering: Rendering) -> Samples:
    """The image in the units of its modality, such as Hounsfield's, with its window and its polarity."""
    try:
        import pydicom
        from pydicom import pixels
    except ImportError:
        raise BadImage('DICOM needs an extra: pip install "sparkml[dicom]"') from None
    with warnings.catch_warnings(action="ignore"):  # they may quote the patient's details
        file = pydicom.dcmread(io.BytesIO(data))
        if "Rows" not in file:
            raise BadImage("it is a DICOM file without an image, such as a report or a directory")
        check_size(file.Rows, file.Columns)
        try:
            stored = pixels.pixel_array(file, index=0)
        except RuntimeError:
            syntax = file.file_meta.TransferSyntaxUID.name
            raise BadImage(
                f"it is compressed as {syntax}, and is damaged or needs: pip install pylibjpeg[all]"
            ) from None
        if file.PhotometricInterpretation == "PALETTE COLOR":
            colours = pixels.apply_color_lut(stored, file)[:, :, :3]
            return Samples(colours, window=(0, np.iinfo(colours.dtype).max))
        if stored.ndim == 3:
            return from_bands(stored, rendering.bands, has_alpha=False)
        return _grey(file, stored, rendering)


def _grey(file: Any, stored: np.ndarray, rendering: Rendering) -> Samples:
    from pydicom import pixels

    modality, viewing = (_group(file, name) for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"))
    values = stored
    rescale = (modality.get("RescaleSlope") or 1, modality.get("RescaleIntercept") or 0)
    if rescale != (1, 0) or modality.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, modality).astype(np.float32)
    window = None if rendering.is_range_given else _window(viewing)
    if not (rendering.is_range_given or window) and viewing.get("VOILUTSequence"):
        values = pixels.apply_voi(values.astype(np.int64), viewing)
        window = (0, 2 ** viewing.VOILUTSequence[0].LUTDescriptor[2] - 1)
    if window and values.dtype == np.uint8:
        values = values.astype(np.uint16)  # or it would be shown as it is
    padding = file.get("PixelPaddingValue")
    if isinstance(padding, int) and values.dtype != np.uint8 and not window and (stored == padding).any():
        values = np.where(stored == padding, np.float32(np.nan), values)
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    return Samples(values[:, :, None], window=window, is_inverted=is_inverted)


def _group(file: Any, name: str) -> Any:
    """Where a file of many frames keeps some attributes for its first. Other files have them at the top."""
    for holder in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(holder) and file[holder][0].get(name):
            return file[holder][0][name][0]
    return file


def _window(viewing: Any) -> Range | None:
    """The first of the windows that the file suggests."""
    if not all(viewing.get(name) is not None and viewing[name].VM for name in ("WindowCenter", "WindowWidth")):
        return None
    centre, width = (
        float(each.value if each.VM == 1 else each.value[0])
        for each in (viewing["WindowCenter"], viewing["WindowWidth"])
    )
    return (centre - width / 2, centre + width / 2 - 1) if width > 1 else None
