"""`sparkml export`: spark-submit [its options] jobs/export_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
