"""`sparkml evaluate`: spark-submit [its options] jobs/evaluate_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
