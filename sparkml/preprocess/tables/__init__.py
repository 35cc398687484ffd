"""Tables of images. A table flows one way, and each step imports only from those before it:

1. It is read into a `Table`: by `sheets` from a file, or by a source from Parquet, TFRecords or a DataFrame.
2. `columns` finds which columns hold the images, the labels, the split and the group.
3. Its rows become items: in `named_files` where they name image files, and in `embedded` where they hold the images.
   `facts` then gives the items what the other columns say, and `repeats` merges rows that name the same file.
"""
