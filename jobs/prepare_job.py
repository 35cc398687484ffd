"""`sparkml prepare` on a cluster: spark-submit [its options] jobs/prepare_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
