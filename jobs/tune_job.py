"""`sparkml tune` on a cluster: spark-submit [its options] jobs/tune_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["tune", *sys.argv[1:]])
