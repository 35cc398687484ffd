"""Images that are not plain 8-bit pictures: those of medicine, satellites and microscopes.

`files` reads one into `Samples`, with `tiff` and `dicom`. `ranges` chooses the one range that brings them to 8 bits.
"""
