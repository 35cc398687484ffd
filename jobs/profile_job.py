"""`sparkml profile`: spark-submit [its options] jobs/profile_job.py CONFIG [section.key=value ...]"""

import sys

from sparkml.cli import main

if __name__ == "__main__":
    main(["profile", *sys.argv[1:]])
