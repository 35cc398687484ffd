"""`sparkml run`: spark-submit [its options] jobs/run_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
